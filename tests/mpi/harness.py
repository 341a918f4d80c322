"""Test cases whose methods run on every rank of an MPI job.

The test process never starts MPI. It keeps one job for each number of ranks
and environment, and tells it over a socket which method to run next. After a
failure, a hang or an abort, the next test gets a new job. The jobs end with the
test run, which fails if one of them does not end well.

`jaxmpi`, `MPI`, `rank` and `size` exist only on the ranks, so use them only
inside test methods.
"""

import atexit
import contextlib
import importlib
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from multiprocessing import connection

import jax
import jax.extend
import launcher
import numpy as np
from absl.testing import parameterized

ADDRESS = os.environ.get("JAXMPI_TEST_SOCKET")
if ADDRESS:
  from mpi4py import MPI

  import jaxmpi

  jax.config.update("jax_enable_x64", True)
  rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
else:
  jaxmpi = MPI = rank = size = None


class RankTest(parameterized.TestCase):
  ranks = 2
  env = {}
  time_limit = launcher.TIME_LIMIT

  def __init__(self, methodName="runTest"):
    super().__init__(methodName)
    if not ADDRESS:
      setattr(self, methodName, self._run_on_ranks)

  def _run_on_ranks(self):
    module = os.path.basename(sys.modules[self.__module__].__file__)
    test = [module.removesuffix(".py"), type(self).__name__]
    kind = self.ranks, *self.env.items()
    job = _jobs.pop(kind, None) or _Job(self.ranks, self.env)
    fault, skip = job.run([*test, self._testMethodName], self.time_limit)
    if fault:
      self.fail(f"{fault}\n{job.stop()}")
    _jobs[kind] = job
    if skip:
      self.skipTest(skip)

  def assertClose(self, got, want, tolerance=1e-10):
    """Checks the structure, the shapes and the values of two pytrees."""
    self.assertEqual(jax.tree.structure(got), jax.tree.structure(want))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
      self.assertEqual(np.shape(a), np.shape(b))
      np.testing.assert_allclose(a, b, tolerance, tolerance)

  def assertIdentical(self, got, want):
    """Checks the dtypes too, and allows no error."""
    self.assertEqual(jax.tree.structure(got), jax.tree.structure(want))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
      self.assertEqual((a.shape, a.dtype), (b.shape, b.dtype))
      self.assertEqual(np.asarray(a).tolist(), np.asarray(b).tolist(), a.dtype)

  def assertMatchesTwin(self, f, twin, xs, order=2):
    """Checks `f(xs[rank])` and its derivatives against one process.

    `twin(xs)` gives every rank's result, and JAX alone differentiates it.
    """
    vs = random(*xs.shape, seed=1)
    loss = lambda r, y: jax.numpy.sin(y + r).sum()
    local = lambda x: loss(rank, f(x))
    total = lambda xs: sum(loss(r, y) for r, y in enumerate(twin(xs)))

    def derivatives(f, loss, x, v):
      gradient = jax.grad(loss)
      result = {"jvp": jax.jvp(f, (x,), (v,)), "grad": gradient(x)}
      if order > 1:
        result["grad of grad"] = jax.vjp(gradient, x)[1](v)[0]
      return result

    got = jax.jit(derivatives, static_argnums=(0, 1))(
      f, local, xs[rank], vs[rank]
    )
    want = jax.jit(derivatives, static_argnums=(0, 1))(
      lambda xs: twin(xs)[rank], total, xs, vs
    )
    want |= {key: want[key][rank] for key in want if key != "jvp"}
    self.assertClose(got, want)

  def assertPartOfWhole(self, f, twin, whole, mine):
    """Checks `f(whole[mine])` against `twin(whole)`, under transformations."""
    loss = lambda f: lambda x: jax.numpy.sin(f(x) + rank).sum()

    def derivatives(f, checkpoint, x, v):
      batch = jax.vmap(f)(jax.numpy.stack([x, v]))
      second = jax.jvp(jax.grad(loss(checkpoint(f))), (x,), (v,))
      return [batch, jax.jvp(f, (x,), (v,))], [jax.grad(loss(f))(x), *second]

    run = jax.jit(derivatives, static_argnums=(0, 1))
    v = random(*whole.shape, seed=1)
    got = jax.device_get(run(f, jaxmpi.checkpoint, whole[mine], v[mine]))
    values, gradients = run(twin, jax.checkpoint, whole, v)
    sums = MPI.COMM_WORLD.allreduce(np.array(gradients))
    self.assertClose(got, (values, [total[mine] for total in sums]))


def random(*shape, seed=0):
  """The same numbers on every rank."""
  return np.random.default_rng(seed).uniform(0.2, 1.0, shape)


def ring():
  return (rank - 1) % size, (rank + 1) % size


def calls(f, *args):
  """The calls in `f`'s jaxpr, as (operation, role) names."""

  def walk(jaxpr):
    for eqn in jaxpr.eqns:
      if eqn.primitive.name == "mpi":
        yield type(eqn.params["op"]).__name__, eqn.params["site"].role.name
      for inner in jax.extend.core.jaxprs_in_params(eqn.params):
        yield from walk(inner)

  return list(walk(jax.make_jaxpr(f)(*args)))


class _Job:
  def __init__(self, ranks, env):
    self.log = tempfile.TemporaryFile("w+")
    with (
      tempfile.TemporaryDirectory() as folder,
      socket.socket(socket.AF_UNIX) as server,
    ):
      address = os.path.join(folder, "socket")
      server.bind(address)
      server.listen(ranks)
      server.settimeout(launcher.TIME_LIMIT)
      self.process = launcher.start(
        ranks,
        "-c",
        f"import sys; sys.path[0] = {os.path.dirname(__file__)!r}; "
        "import harness; harness.serve()",
        env=env | {"JAXMPI_TEST_SOCKET": address},
        stdout=self.log,
        stderr=self.log,
      )
      self.ranks = []
      while len(self.ranks) < ranks:
        try:
          self.ranks.append(connection.Connection(server.accept()[0].detach()))
        except TimeoutError:
          raise RuntimeError(f"No job started:\n{self.stop()}") from None

  def run(self, test, time_limit):
    """Returns the first fault on any rank, and a rank's reason to skip."""
    self.last_test = ".".join(test)
    skip = ""
    try:
      for link in self.ranks:
        link.send(test)
      busy = list(self.ranks)
      while busy:
        ready = connection.wait(busy, time_limit)
        if not ready:
          return f"No result within {time_limit} seconds.", ""
        fault, skipped = ready[0].recv()
        if fault:
          return fault, ""
        skip = skip or skipped
        busy.remove(ready[0])
    except (EOFError, ConnectionError):
      return "The job died.", ""
    return "", skip

  def stop(self):
    """Ends the job, and returns its output."""
    launcher.stop(self.process)
    with self.log:
      self.log.seek(0)
      return self.log.read()

  def finish(self):
    """Lets the ranks exit. Returns what went wrong, if anything did."""
    with contextlib.suppress(ConnectionError):  # The status then tells.
      for link in self.ranks:
        link.send(None)
    try:
      status = self.process.wait(launcher.TIME_LIMIT)
    except subprocess.TimeoutExpired:
      status = "none, as it hung"
    output = self.stop()
    if status != 0:
      return f"After {self.last_test}, a job's status was {status}:\n{output}"


_jobs = {}


def finish_jobs():
  """Ends the jobs, and returns what went wrong. conftest.py calls this."""
  faults = [_jobs.pop(kind).finish() for kind in list(_jobs)]
  return "\n".join(filter(None, faults))


@atexit.register
def _finish_without_pytest():
  if faults := finish_jobs():
    print(faults, file=sys.stderr, flush=True)
    os._exit(1)


def serve():
  """Runs on each rank."""
  with connection.Client(ADDRESS) as link:
    for module, case, method in iter(link.recv, None):
      result = unittest.TestResult()
      getattr(importlib.import_module(module), case)(method).run(result)
      faults = [f"Rank {rank}: {t}" for _, t in result.errors + result.failures]
      skips = [f"Rank {rank}: {reason}" for _, reason in result.skipped]
      if not faults:
        jax.effects_barrier()
      link.send(("\n".join(faults), "\n".join(skips)))
