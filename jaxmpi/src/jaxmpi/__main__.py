"""Prints the versions and the MPI in use, and tests them on these ranks.

usage: mpiexec -n 2 python -m jaxmpi
"""

import argparse
import platform
import sys

import jax
import jax.numpy as jnp
import jaxlib
import mpi4py
import numpy as np
from jax import Array
from mpi4py import MPI

import jaxmpi
from jaxmpi._runtime import settings

_RANK, _SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def _describe() -> None:
  hosts = set(MPI.COMM_WORLD.allgather(MPI.Get_processor_name()))
  mpi = MPI.Get_library_version().strip("\0\n ").splitlines()[0]
  staged = settings.stage or jax.default_backend() != "cpu"
  facts = {
    "jaxmpi": jaxmpi.__version__,
    "jax": f"{jax.__version__}, jaxlib {jaxlib.__version__}",
    "Python": f"{platform.python_version()}, mpi4py {mpi4py.__version__}",
    "MPI": " ".join(mpi.split()),
    "ranks": f"{_SIZE}, on {len(hosts)} host{'s' * (len(hosts) > 1)}",
    "arrays": jax.default_backend() + ", staged through the host" * staged,
    "check": "on" if settings.check else "off",
    "timeout": f"{settings.timeout:g} s" if settings.timeout else "none",
  }
  if _RANK == 0:
    for name, fact in facts.items():
      print(f"{name:8}{fact}", flush=True)


def _loss(x: Array) -> Array:
  left, right = (_RANK - 1) % _SIZE, (_RANK + 1) % _SIZE
  big = jnp.tile(x, 1 << 16)  # Too large for MPI to buffer.
  requests = jaxmpi.irecv(big, right), jaxmpi.isend(big, left)
  before = jaxmpi.sendrecv(x, x, left, right)
  total = jaxmpi.allreduce(x)
  return (x * (before + 2 * jaxmpi.wait(requests)[0][-1] + total)).sum()


def _self_test() -> bool:
  xs = np.arange(1.0, _SIZE + 1)
  before, after = np.roll(xs, 1), np.roll(xs, -1)
  losses = xs * (before + 2 * after + xs.sum())
  slopes = 3 * (before + after) + 2 * xs.sum()
  loss, slope = jax.jit(jax.value_and_grad(_loss))(xs[_RANK, None])
  jax.effects_barrier()
  got, want = [float(loss), float(slope[0])], [losses[_RANK], slopes[_RANK]]
  if not (right := np.allclose(got, want, rtol=1e-4)):
    print(f"rank {_RANK}: expected {want}, but found {got}", file=sys.stderr)
  return all(MPI.COMM_WORLD.allgather(right))


def _main() -> int:
  argparse.ArgumentParser(
    "python -m jaxmpi", description=__doc__.splitlines()[0]
  ).parse_args()
  _describe()
  passed = _self_test()
  if _RANK == 0:
    verdict = "passed" if passed else "FAILED"
    print(f"self-test {verdict} on {_SIZE} rank{'s' * (_SIZE > 1)}")
  return int(not passed)


if __name__ == "__main__":
  sys.exit(_main())
