"""Large messages, many communicators, the compilation cache, and threads.

FULL_LOAD=1 runs them at full size, which takes about 14 GiB and some minutes.
"""

import concurrent.futures
import ctypes
import os
import tempfile
import time

import jax
import jax.numpy as jnp
import launcher
import numpy as np
from absl.testing import absltest
from harness import MPI, RankTest, jaxmpi, rank, ring, size

FULL = bool(os.environ.get("FULL_LOAD"))


class LoadTest(RankTest):
  time_limit = launcher.TIME_LIMIT * (20 if FULL else 1)

  def beyond_an_int(self):
    """A count that an int cannot hold, or a small one with a lower limit."""
    if FULL:
      return 2**31 + 2048
    limit = ctypes.c_int64.in_dll(
      jaxmpi._runtime.library.native, "jaxmpi_max_count"
    )
    self.addCleanup(setattr, limit, "value", limit.value)
    limit.value = 2**16
    return 2**17 + 2048

  def test_more_elements_than_an_int_counts(self):
    rows = self.beyond_an_int() // 1024
    column = (np.arange(rows) % 251 + 1).astype(np.uint8)[:, None]
    moves = [
      lambda x: jaxmpi.recv(x, 0) if rank else jaxmpi.send(x, 1),
      lambda x: jaxmpi.wait(
        (jaxmpi.irecv if rank else jaxmpi.isend)(x, 1 - rank)
      ),
      lambda x: jaxmpi.bcast(x, 0),
      lambda x: jaxmpi.allreduce(x, MPI.BOR),
      lambda x: jaxmpi.gatherv(x[: 0 if rank else rows], [rows, 0], 1),
    ]
    for move in moves:
      f = jax.jit(lambda c: move(jnp.broadcast_to(c, (rows, 1024))))
      got = f(column * (rank == 0))
      jax.effects_barrier()
      if rank == 1:
        got = np.asarray(got)
        self.assertTrue((got.min(1) == column[:, 0]).all())
        self.assertTrue((got.max(1) == column[:, 0]).all())
      del got

  def test_derivative_of_more_bytes_than_an_int_counts(self):
    n = self.beyond_an_int() // 8

    def f(x):
      if rank == 0:
        jaxmpi.send(jnp.pad(x, (n - 2, 0)), 1)
        return 0.0
      return jaxmpi.recv(jnp.zeros(n), 0)[-2:] @ np.array([2.0, 3.0])

    got = jax.jit(jax.value_and_grad(f))(np.ones(2))
    self.assertClose(got, (5.0, np.zeros(2)) if rank else (0.0, np.r_[2, 3]))

  def test_more_rows_than_an_int_counts_are_refused(self):
    x = jax.ShapeDtypeStruct((2**30,), np.uint8)
    with self.assertRaisesRegex(ValueError, "at most 2147483647.*longer rows"):
      jax.eval_shape(lambda x: jaxmpi.allgatherv(x, [2**30] * size), x)

  def test_communicators_made_used_and_freed_in_turn(self):
    for i in range(10_000 if FULL else 3000):  # MPICH holds 2,048 at most.
      comm = MPI.COMM_WORLD.Split(rank) if i % 3 else MPI.COMM_WORLD.Dup()
      got = jaxmpi.allreduce(i, comm=comm)
      comm.Free()
      self.assertEqual(int(got), i if i % 3 else i * size)

  def test_threads_mixed_with_mpi4py(self):
    def work(scale, comm):
      def f(x):
        left, right = ring()
        pair = (
          jaxmpi.irecv(x, left, comm=comm),
          jaxmpi.isend(x, right, comm=comm),
        )
        return scale * jaxmpi.allreduce(x, comm=comm) * jaxmpi.wait(pair)[0]

      gradient, results = jax.jit(jax.grad(f)), set()
      time.sleep(0.2 * (scale == rank + 1))  # Ranks start them in two orders.
      for _ in range(2000 if FULL else 20):
        slope = np.array(gradient(1.0))
        jax.effects_barrier()
        comm.Allreduce(MPI.IN_PLACE, slope)
        results.add(float(slope))
      return results

    comms = [MPI.COMM_WORLD.Dup() for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
      got = list(pool.map(work, [1.0, 2.0], comms))
    for comm in comms:
      comm.Free()
    self.assertEqual(got, [{2.0 * scale * size**2} for scale in (1, 2)])


class CompilationCacheTest(absltest.TestCase):
  def test_shared_by_ranks_and_across_runs(self):
    # The second run has its ranks reversed, in a communicator at a new address.
    source = """
      import os
      hits = []
      jax.monitoring.register_event_listener(lambda e, **_: hits.append(e))
      again = int(os.environ["AGAIN"])
      others = [MPI.COMM_WORLD.Dup() for _ in range(3 * again)]
      comm = MPI.COMM_WORLD.Split(0, -rank if again else rank)
      me = comm.rank

      def f(x):
        y = jaxmpi.wait([jaxmpi.irecv(x, 1 - me, comm=comm),
                         jaxmpi.isend(x * x, 1 - me, comm=comm)])[0]
        return y * jaxmpi.bcast(x, 0, comm=comm)

      gradient = jax.jit(jax.grad(f))(me + 2.0)
      missed = any("cache_misses" in name for name in hits)
      found = any("cache_hits" in name for name in hits)
      os.write(1, f"{me} {gradient} {found and not missed}\\n".encode())
      """
    with tempfile.TemporaryDirectory() as folder:
      env = {
        "JAX_COMPILATION_CACHE_DIR": folder,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
      }
      for again in "01":
        job = launcher.run_script(2, source, env | {"AGAIN": again})
        self.assertEqual(job.returncode, 0, job.stderr)
        cached = again == "1"
        self.assertCountEqual(
          job.stdout.splitlines(), [f"0 21.0 {cached}", f"1 12.0 {cached}"]
        )


if __name__ == "__main__":
  absltest.main()
