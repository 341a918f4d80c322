"""Measures what non-blocking messages gain when one rank is late.

usage: mpiexec -n 2 -bind-to core python benchmarks/overlap.py

Each step passes a halo around a ring, and does one unit of work that does not
need it. The ranks take turns to be one unit late with their halo. On two ranks
a step then lasts 2 units if the work follows the message, and 1.5 with perfect
overlap. Inside one `jit`, XLA chooses where the work goes, in both variants.
"""

import argparse
import functools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
from _timing import COMM, seconds
from jax import Array

import jaxmpi

LEFT, RIGHT = (COMM.rank - 1) % COMM.size, (COMM.rank + 1) % COMM.size
STEPS = 8

type Map = Callable[[Array], Array]


@jax.jit
def _work(u: Array) -> Array:
  return jax.lax.fori_loop(0, 50, lambda _, u: jnp.sin(u) + 0.5, u)


def _blocking(width: int, u: Array) -> Array:
  halo = jaxmpi.sendrecv(u[-width:], u[:width], LEFT, RIGHT)
  return _work(u).at[:width].add(halo)


def _overlapped(width: int, u: Array) -> Array:
  coming, sent = jaxmpi.irecv(u[:width], LEFT), jaxmpi.isend(u[-width:], RIGHT)
  interior = _work(u)
  halo, _ = jaxmpi.wait((coming, sent))
  return interior.at[:width].add(halo)


def _simulate(step: Map, u: Array) -> Array:
  for i in range(STEPS):
    u = step(_work(u) if i % COMM.size == COMM.rank else u)
  return u.sum()


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("--cells", type=int, default=1 << 15, help="on each rank")
  parser.add_argument("--halo", type=int, default=256, help="cells sent")
  parser.add_argument("--turns", type=int, default=9)
  args = parser.parse_args()
  if not 0 < args.halo <= args.cells or args.turns < 1:
    parser.error("needs 0 < halo <= cells, and at least one turn")
  u = jnp.linspace(0, 1, args.cells)
  lines = [
    "| program | pass | sendrecv, ms a step | isend and irecv | ratio |",
    "|---|---|---|---|---|",
  ]
  for program in "one jit", "Python loop":
    for direction in "forward", "gradient":
      runs: list[Callable[[], Array]] = []
      for step in _blocking, _overlapped:
        f: Map = functools.partial(
          _simulate, functools.partial(step, args.halo)
        )
        f = jax.grad(f) if direction == "gradient" else f
        f = jax.jit(f) if program == "one jit" else f
        runs.append(functools.partial(f, u))
      assert jnp.allclose(runs[0](), runs[1](), rtol=1e-4)  # Compiles too.
      turns = [[seconds(run) for run in runs] for _ in range(args.turns)]
      a, b = (1e3 * statistics.median(t) / STEPS for t in zip(*turns))
      lines.append(
        f"| {program} | {direction} | {a:.2f} | {b:.2f} | {b / a:.2f} |"
      )
  if COMM.rank == 0:
    print("\n".join(lines))


if __name__ == "__main__":
  main()
