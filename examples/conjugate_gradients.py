"""Differentiates a linear solve without differentiating its iterations.

usage: mpiexec -n 4 python examples/conjugate_gradients.py

It solves (c - Δ) u = 1 on the unit square, with u = 0 on the boundary. Each
rank holds some rows, not all equally many. Through `custom_linear_solve`, the
gradient by the field c costs one more solve, and no iterate is stored.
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
up = rank - 1 if rank > 0 else MPI.PROC_NULL
down = rank + 1 if rank < size - 1 else MPI.PROC_NULL
TOLERANCE, MAX_ITERATIONS = 1e-12, 10_000
MAX_SIZE = 80  # The check on one process builds a dense matrix.

type State = tuple[Array, Array, Array, Array, int]


def laplacian(u: Array) -> Array:
  zero = jnp.zeros_like(u[:1])  # A receive from PROC_NULL returns its buffer.
  above = jaxmpi.sendrecv(u[-1:], zero, source=up, dest=down)
  below = jaxmpi.sendrecv(u[:1], zero, source=down, dest=up)
  wide = jnp.pad(jnp.concatenate([above, u, below]), [(0, 0), (1, 1)])
  around = wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]
  return (around - 4 * u) * (u.shape[1] + 1) ** 2


def conjugate_gradients(matvec: Callable[[Array], Array], b: Array) -> Array:
  """Solves `matvec(u) = b`. The result is NaN if it does not converge."""
  first = jaxmpi.vdot(b, b)
  goal = TOLERANCE**2 * first

  def unfinished(state: State) -> Array:
    # The residual is global, so all ranks stop at the same iteration.
    *_, rr, count = state
    return (rr > goal) & (count < MAX_ITERATIONS)

  def iterate(state: State) -> State:
    u, r, p, rr, count = state
    q = matvec(p)
    alpha = rr / jaxmpi.vdot(p, q)
    u, r = u + alpha * p, r - alpha * q
    new_rr = jaxmpi.vdot(r, r)
    return u, r, r + new_rr / rr * p, new_rr, count + 1

  start = (jnp.zeros_like(b), b, b, first, 0)
  u, _, _, rr, _ = jax.lax.while_loop(unfinished, iterate, start)
  return jnp.where(rr <= goal, u, jnp.nan)


def loss(c: Array) -> Array:
  """The sum of u² over the whole square, given this rank's rows of c."""
  u = jax.lax.custom_linear_solve(
    lambda u: c * u - laplacian(u),
    jnp.ones_like(c),
    conjugate_gradients,
    symmetric=True,
  )
  return jaxmpi.sum_to_shared(jnp.sum(u**2))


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
  blocks = np.array_split(c, size)
  counts = [len(block) for block in blocks]

  print(f"Solving on {n} x {n} cells. Rows on each rank: {counts}", flush=True)
  value, gradient = jax.jit(jax.value_and_grad(loss))(blocks[rank])
  print(f"The loss is {value:.6e}. Solving on one process", flush=True)

  got = jaxmpi.allgatherv(gradient, counts)
  want = jax.jit(jax.grad(twin))(c)
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  verdict = "matches" if error < 1e-9 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  return 0 if verdict == "matches" else 1


if __name__ == "__main__":
  sys.exit(main())
