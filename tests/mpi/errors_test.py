"""Bad input raises while tracing. What only a handler can see ends the job."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest, parameterized
from harness import MPI, RankTest, jaxmpi, rank, size


def freed():
  comm = MPI.COMM_SELF.Dup()
  jaxmpi.barrier(comm=comm)
  comm.Free()
  return comm


def user_op():
  return MPI.Op.Create(lambda *_: None)


def transposed(f):
  return jax.linear_transpose(f, 1.0)(1.0)


# The call, and its message: the function, what it expected, and what it found.
BAD_INPUT = {
  "root": (lambda: jaxmpi.bcast(1, 2), "bcast", "root from 0 to 1", "2"),
  "negative_root": (lambda: jaxmpi.gather(1, -1), "gather", "root", "-1"),
  "float_root": (lambda: jaxmpi.gather(1, 0.0), "gather", "integer", "0.0"),
  "traced_root": (
    lambda: jax.jit(jaxmpi.scatter)(1, 0), "scatter", "static root", "traced"),
  "dest": (lambda: jaxmpi.send(1, 2), "send", "dest from 0 to 1", "2"),
  "wildcard_dest": (
    lambda: jaxmpi.send(1, MPI.ANY_SOURCE), "send", "dest from 0", "-"),
  "source": (lambda: jaxmpi.sendrecv(1, 1, 7, 0), "sendrecv", "source", "7"),
  "none_peer": (lambda: jaxmpi.recv(1, None), "recv", "integer", "None"),
  "tag": (lambda: jaxmpi.send(1, 0, tag=-5), "send", "tag from 0", "-5"),
  "large_tag": (lambda: jaxmpi.recv(1, tag=2**31), "recv", "tag", "2147483648"),
  "traced_float_peer": (
    lambda: jax.jit(jaxmpi.send)(1, 0.0), "send", "integer", "float64"),
  "batched_peer": (
    lambda: jax.vmap(jaxmpi.send)(jnp.ones(2), jnp.arange(2)),
    "send", "one peer", "batched"),
  "batched_peer_transposed": (
    lambda: jax.vmap(lambda p: transposed(lambda x: jaxmpi.recv(x, p)))(
      jnp.arange(2)), "recv", "one peer", "batched"),
  "status": (lambda: jaxmpi.recv(1, status=[]), "recv", "MPI.Status", r"\["),
  "token": (lambda: jaxmpi.barrier(token=1), "barrier", "token", "1"),
  "text_token": (lambda: jaxmpi.barrier(token="t"), "barrier", "token", "'t'"),
  "leading_axis": (
    lambda: jaxmpi.alltoall({"a": np.ones(2), "b": np.ones((3, 2), int)}),
    "alltoall", "leading axis of length 2", r"\(3, 2\) at x\['b'\]"),
  "scalar_rows": (
    lambda: jaxmpi.reduce_scatter(1.0), "reduce_scatter", "axis", r"\(\)"),
  "scatter_axis": (
    lambda: jaxmpi.scatter(np.ones(3), rank), "scatter", "axis", r"\(3,\)"),
  "bitwise_float": (
    lambda: jaxmpi.allreduce([1, 1.0], MPI.BOR),
    "allreduce", "integers for BOR", "float64"),
  "logical_float": (
    lambda: jaxmpi.scan(1.0, MPI.LAND), "scan", "for LAND", "float64"),
  "complex_max": (
    lambda: jaxmpi.reduce(1j, MPI.MAX, 0), "reduce", "real", "complex128"),
  "bool_sum": (lambda: jaxmpi.allreduce(True), "allreduce", "numbers", "LOR"),
  "key_sum": (
    lambda: jaxmpi.allreduce(jax.random.key(0)), "allreduce", "numbers", "key"),
  "text_op": (lambda: jaxmpi.allreduce(1, "sum"), "allreduce", "SUM", "'sum'"),
  "user_op": (
    lambda: jaxmpi.allreduce(1, user_op()), "allreduce", "SUM", "user-defined"),
  "maxloc": (
    lambda: jaxmpi.allreduce(1, MPI.MAXLOC), "allreduce", "SUM", "predefined"),
  "text": (lambda: jaxmpi.bcast({"a": "b"}, 0), "bcast", "arrays", "str"),
  "objects": (
    lambda: jaxmpi.send(np.array([None]), 0), "send", "arrays", "of object"),
  "freed": (lambda: jaxmpi.barrier(comm=freed()), "barrier", "live", "freed"),
  "not_a_comm": (lambda: jaxmpi.barrier(comm=0), "barrier", "intracomm", "int"),
  "vdot_trees": (lambda: jaxmpi.vdot([1], (1,)), "vdot", r"\[\*\]", r"\(\*,\)"),
  "vdot_sizes": (lambda: jaxmpi.vdot(1, np.ones(2)), "vdot", "sizes", "2"),
  "transposed_max": (
    lambda: transposed(lambda x: jaxmpi.allreduce(x, MPI.MAX)),
    "allreduce", "SUM", "MAX"),
  "transposed_wildcard": (
    lambda: transposed(jaxmpi.recv), "recv", "source", "ANY_SOURCE"),
  "order": (lambda: jaxmpi.check_grads(abs, [1.0], 0), "check_grads", "1", "0"),
}  # fmt: skip


class BadInputTest(RankTest):
  @parameterized.named_parameters((name, name) for name in BAD_INPUT)
  def test_raises_before_any_message(self, name):
    call, function, expected, found = BAD_INPUT[name]
    if rank == 1:
      with self.assertRaisesRegex(
        (TypeError, ValueError, NotImplementedError),
        f"jaxmpi.{function} on rank 1: expected .*{expected}.*found .*{found}",
      ):
        call()
    self.assertEqual(jaxmpi.allreduce(1), size)

  def test_intercommunicator(self):
    inter = MPI.COMM_SELF.Create_intercomm(0, MPI.COMM_WORLD, 1 - rank)
    self.addCleanup(inter.Free)
    with self.assertRaisesRegex(TypeError, "intracommunicator.*Intercomm"):
      jaxmpi.barrier(comm=inter)


class AbortTest(parameterized.TestCase):
  @parameterized.named_parameters(
    (
      "traced_peer",
      "jax.jit(jaxmpi.send)(1.0, 5) if rank else jaxmpi.recv(1.0)",
      "jaxmpi.send on rank 1: expected dest from 0 to 1, .* found 5",
    ),
    (
      "traced_tag_beyond_int32",
      """
      jax.config.update("jax_enable_x64", True)
      send = jax.jit(lambda tag: jaxmpi.send(1.0, 0, tag=tag - 2**32))
      send(0) if rank else jaxmpi.recv(1.0)
      """,
      "jaxmpi.send on rank 1: expected a tag from 0 to",
    ),
    (
      "longer_message",
      "jaxmpi.send(jnp.ones(3), 0) if rank else jaxmpi.recv(jnp.ones(2), 1)",
      r"recv on rank 0: .*\n  expected: float32\[2]\n  sent: float32\[3]",
    ),
    (
      "shorter_message",
      """
      x, comm = jnp.ones(2 - rank), MPI.COMM_WORLD
      jaxmpi.send(x, 0, comm=comm) if rank else jaxmpi.recv(x, comm=comm)
      """,
      "jaxmpi.recv on rank 0: expected 8 bytes from rank 1, .* shorter: 4",
    ),
    (
      "derivative_of_another_size",
      """
      _, back = jax.vjp(lambda x: jaxmpi.sendrecv(x, x, 1 - rank, 1 - rank), 1.)
      jax.vmap(back)(jnp.ones(2 + rank))
      """,
      r"jaxmpi.sendrecv \(backward pass\) on rank .*\n.*vmap of .*\n.*vmap of",
    ),
    (
      "error_in_mpi",
      "jaxmpi.scatter(jnp.ones((2, 9)) if rank == 0 else jnp.ones(2), 0)",
      "jaxmpi.scatter on rank 1: MPI reports: .*(?i:truncat)",
    ),
    (
      "freed_under_a_compiled_function",
      """
      comm = MPI.COMM_WORLD.Dup()
      f = jax.jit(lambda: jaxmpi.barrier(comm=comm))
      f()
      comm.Free()
      jaxmpi.barrier(comm=MPI.COMM_WORLD.Dup())  # It must not take its place.
      f()
      """,
      "jaxmpi.barrier on rank .: its communicator was freed",
    ),
  )
  def test_ends_the_job_with_the_cause(self, source, message):
    job = launcher.run_script(2, source)
    self.assertNotEqual(job.returncode, 0)
    self.assertRegex(job.stderr, message)


class ImportTest(absltest.TestCase):
  def python(self, source):
    return subprocess.run(
      [sys.executable, "-P", "-c", source],
      capture_output=True,
      text=True,
      timeout=launcher.TIME_LIMIT,
    )

  def test_stock_jax_is_refused_with_the_way_out(self):
    job = self.python(
      "from jax.interpreters import ad; del ad.linear_map_hooks; import jaxmpi"
    )
    self.assertRegex(job.stderr, "ImportError: .* stock JAX.*pip install")

  def test_only_the_start_up_acts_at_import(self):
    job = self.python(
      "import os, signal, sys, unittest.mock, jax, mpi4py\n"
      "mpi4py.rc.initialize = False\n"
      "sys.modules['jaxmpi._startup'] = unittest.mock.Mock()\n"
      "state = lambda: (sys.excepthook, signal.getsignal(signal.SIGINT),\n"
      "                 os.listdir('/proc/self/task'))\n"
      "before = state()\n"
      "import jaxmpi, jaxmpi._checks.signatures, jaxmpi._core.lowering\n"
      "import jaxmpi._runtime.failures, jaxmpi._runtime.hashing\n"
      "from mpi4py import MPI\n"
      "print(MPI.Is_initialized(), MPI.Comm.__hash__, state() == before)"
    )
    self.assertEqual(job.stdout, "False None True\n", job.stderr)

  def test_version_is_the_wheels(self):
    job = self.python("import jaxmpi; print(jaxmpi.__version__)")
    self.assertRegex(job.stdout, r"^[.\d]+\+h[0-9a-f]{8}$", job.stderr)

  def test_one_rank_needs_no_launcher(self):
    job = self.python(
      "import jax, jaxmpi\n"
      "print(jax.grad(lambda x: jaxmpi.sendrecv(x * x, x, 0, 0))(3.0))"
    )
    self.assertEqual((job.returncode, job.stdout), (0, "6.0\n"), job.stderr)


if __name__ == "__main__":
  absltest.main()
