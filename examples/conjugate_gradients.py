"""Differentiates a linear solve without differentiating its iterations.

usage: mpiexec -n 4 python examples/conjugate_gradients.py

It solves (c - Δ) u = 1 on the unit square, with u = 0 on the boundary. Under
`jaxmpi.on_global`, JAX's own `cg` works on the ranks' blocks. The gradient by
the field c costs one more solve, and no iterate is stored.
"""

import argparse
import contextlib
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
MAX_SIZE = 80  # The check on one process builds a dense matrix.


def loss(c: Array, grid: jaxmpi.Grid) -> Array:
  """The sum of u² over the whole square, given this rank's block of c."""

  def on_a_block(u: Array) -> Array:
    wide = grid.pad(u)
    around = wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]
    return (around - 4 * u) * (grid.shape[0] + 1) ** 2

  laplacian = jaxmpi.on_blocks(on_a_block, grid, grid)

  def on_the_whole(c: Array) -> Array:
    u, _ = cg(lambda u: c * u - laplacian(u), jnp.ones_like(c), tol=1e-12)
    return jnp.sum(u**2)

  return jaxmpi.on_global(on_the_whole, grid, None)(c)


def twin(c: Array) -> Array:
  """The same loss on one process, by a direct solve."""
  n = len(c)
  line = (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n)) * (n + 1) ** 2
  square = jnp.kron(line, np.eye(n)) + jnp.kron(np.eye(n), line)
  u = jnp.linalg.solve(jnp.diag(c.ravel()) - square, jnp.ones(n * n))
  return jnp.sum(u**2)


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=37, help="cells on a side")
  args = parser.parse_args()
  if not size <= args.size <= MAX_SIZE:
    parser.error(
      f"--size must be from {size}, a row for each rank, to {MAX_SIZE}, "
      "which the dense check can solve"
    )
  return args


def main() -> int:
  if rank > 0:  # Only rank 0 prints.
    sys.stdout = io.StringIO()
  with contextlib.redirect_stderr(sys.stdout if rank else sys.stderr):
    n = parse_args().size
  c = np.random.default_rng(0).uniform(0, 50, (n, n))
  grid = jaxmpi.Grid((n, n))

  print(f"Solving on {grid}", flush=True)
  run = jax.value_and_grad(lambda c: loss(c, grid))
  value, gradient = jax.jit(run)(c[grid.slices])
  print(f"The loss is {value:.6e}. Solving on one process", flush=True)

  got = grid.allgather(gradient)
  want = jax.jit(jax.grad(twin))(c)
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  verdict = "matches" if error < 1e-9 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  return 0 if verdict == "matches" else 1


if __name__ == "__main__":
  sys.exit(main())
