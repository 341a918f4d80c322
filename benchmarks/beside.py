"""Times loops of jaxmpi's calls beside those of another build.

usage: mpiexec -n 2 -bind-to core python benchmarks/beside.py PACKAGE

PACKAGE is the folder `jaxmpi` from that build's wheel. A copy of it is imported
under another name, so the two take turns in one job. A turn outlasts the
watchdog's period, so that each build pays for most of its own watchdog's work.
"""

import argparse
import functools
import importlib
import itertools
import pathlib
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from _timing import COMM, per_call
from jax import Array

import jaxmpi

PEER = 1 - COMM.rank
STEPS: dict[str, Callable[[ModuleType, Array], Array]] = {
  "allreduce": lambda mpi, x: mpi.allreduce(x),
  "bcast": lambda mpi, x: mpi.bcast(x, 0),
  "alltoall": lambda mpi, x: mpi.alltoall(x.reshape(2, -1)).reshape(-1),
  "sendrecv": lambda mpi, x: mpi.sendrecv(x, x, PEER, PEER),
}
# Where the package names itself: in imports, its files and XLA's targets.
_NAME = re.compile(
  r'(?<=from )jaxmpi|(?<=files\(")jaxmpi|jaxmpi(?=_{|\._"|_mod)'
)


def _import_copy(package: pathlib.Path, folder: str) -> ModuleType:
  copy = shutil.copytree(package, pathlib.Path(folder, "other"))
  for path in copy.rglob("*.py"):
    path.write_text(_NAME.sub("other", path.read_text()))
  sys.path.append(folder)
  return importlib.import_module("other")


def _loop(
  step: Callable[[Array], Array], x: Array, gradient: bool, calls: int
) -> Callable[[], Array]:
  def run(x: Array) -> Array:
    return jax.lax.fori_loop(0, calls, lambda _, x: step(x), x).sum()

  return functools.partial(jax.jit(jax.grad(run) if gradient else run), x)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("package", type=pathlib.Path)
  parser.add_argument("--turns", type=int, default=15)
  parser.add_argument("--seconds", type=float, default=0.3)
  parser.add_argument("--gradient", action="store_true")
  args = parser.parse_args()
  with tempfile.TemporaryDirectory() as folder:
    builds = {"ours": jaxmpi, "other": _import_copy(args.package, folder)}
  for size, (name, step) in itertools.product((8, 1 << 20), STEPS.items()):
    x = jnp.zeros(size // 4, jnp.float32)
    makers = {
      key: functools.partial(
        _loop, functools.partial(step, mpi), x, args.gradient
      )
      for key, mpi in builds.items()
    }
    times = per_call(dict(makers), args.turns, args.seconds)
    ratios = [a / b for a, b in zip(*times.values(), strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    if COMM.rank == 0:
      print(
        f"{name:9} {size:7} B: {middle:.3f} of the other's "
        f"{1e6 * statistics.median(times['other']):.2f} us, with quartiles "
        f"{low:.3f} and {high:.3f}"
      )


if __name__ == "__main__":
  main()
