"""Differentiates a solver that chooses its own time steps.

usage: mpiexec -n 4 python examples/adaptive_steps.py

It solves Burgers' equation on a ring. The fastest cell on any rank sets each
step, so the number of steps is not known in advance. Inside
`jaxmpi.checkpoint`, the `while_loop` still has a gradient, in fixed memory.
"""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
END, CFL = 0.5, 0.4

type Map = Callable[[Array], Array]
type State = tuple[Array, Array, int]


def solve(u: Array, dx: float, pad: Map, largest: Map) -> tuple[Array, int]:
  """Returns u at the end, and the number of steps."""

  def step(state: State) -> State:
    t, u, steps = state
    speed = largest(jnp.abs(u))
    dt = jnp.minimum(CFL * dx / speed, END - t)
    wide = pad(u)
    left, right = wide[:-1], wide[1:]
    flux = (left**2 + right**2) / 4 - speed * (right - left) / 2
    return t + dt, u - dt / dx * jnp.diff(flux), steps + 1

  start = jnp.zeros(()), u, 0
  return jax.lax.while_loop(lambda state: state[0] < END, step, start)[1:]


def loss(u: Array, grid: jaxmpi.Grid) -> tuple[Array, int]:
  """The energy that is left at the end, given this rank's block of u."""
  dx = 1 / grid.shape[0]
  # All ranks get the same speed, so they take the same steps.
  largest = lambda x: jaxmpi.allreduce(x.max(), MPI.MAX)
  u, steps = jaxmpi.checkpoint(lambda u: solve(u, dx, grid.pad, largest))(u)
  return jaxmpi.sum_to_shared(dx * jnp.sum(u**2)), steps


def twin(u: Array) -> Array:
  """The same loss on one process."""
  dx = 1 / len(u)
  u, _ = solve(u, dx, lambda u: jnp.pad(u, 1, "wrap"), jnp.max)
  return dx * jnp.sum(u**2)


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=301, help="cells")
  args = parser.parse_args()
  if args.size < size:
    parser.error(f"--size must be at least {size}, a cell for each rank")
  return args


def main() -> int:
  if rank > 0:  # Only rank 0 prints.
    sys.stdout = io.StringIO()
  with contextlib.redirect_stderr(sys.stdout if rank else sys.stderr):
    n = parse_args().size
  grid = jaxmpi.Grid((n,), periodic=True)
  u = 0.5 + np.sin(2 * np.pi * np.arange(n) / n + 0.1)

  run = jax.value_and_grad(lambda u: loss(u, grid), has_aux=True)
  (energy, steps), gradient = jax.jit(run)(u[grid.slices])
  print(f"After {steps} steps on {n} cells, the energy is {energy:.6f}")

  got = grid.allgather(gradient)
  want = jax.jit(jax.jacfwd(twin))(u)  # Forward mode replays nothing.
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  verdict = "matches" if error < 1e-9 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  return 0 if verdict == "matches" else 1


if __name__ == "__main__":
  sys.exit(main())
