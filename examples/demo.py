"""Differentiates an MPI program, and checks it against one process.

usage: mpiexec -n 2 python examples/demo.py

Heat diffuses around a ring that is split among the ranks. The program holds
only the forward messages, and `jax.grad` derives the backward ones.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
left, right = (rank - 1) % size, (rank + 1) % size
CELLS, STEPS = 4, 10  # Cells on each rank.


def diffuse(wide: jax.Array) -> jax.Array:
  """One step for all cells of `wide` but the two at its ends."""
  u = wide[1:-1]
  return u + 0.2 * u * (wide[:-2] - 2 * u + wide[2:])


def loss(u: jax.Array) -> jax.Array:
  """The loss of the whole ring, given this rank's cells."""

  def step(_: int, u: jax.Array) -> jax.Array:
    before = jaxmpi.sendrecv(u[-1:], u[:1], source=left, dest=right)
    after = jaxmpi.sendrecv(u[:1], u[:1], source=right, dest=left)
    return diffuse(jnp.concatenate([before, u, after]))

  u = jax.lax.fori_loop(0, STEPS, step, u)
  share = u / jaxmpi.allreduce(u.sum())
  return jaxmpi.sum_to_shared(jnp.sum(share * jnp.log(share)))


def twin(u: jax.Array) -> jax.Array:
  """The same loss on one process, given all cells."""
  for _ in range(STEPS):
    u = diffuse(jnp.pad(u, 1, mode="wrap"))
  share = u / u.sum()
  return jnp.sum(share * jnp.log(share))


def main() -> int:
  start = np.random.default_rng(0).uniform(0.2, 1.0, (size, CELLS))
  got = jaxmpi.allgather(jax.jit(jax.grad(loss))(start[rank]))
  want = jax.jit(jax.grad(twin))(start.ravel()).reshape(size, CELLS)
  error = float(jnp.abs(got - want).max() / jnp.abs(want).max())
  matches = error < 1e-10
  if rank == 0:
    np.set_printoptions(precision=6, floatmode="fixed", sign=" ")
    for r in range(size):
      print(f"rank {r}'s gradient  {np.asarray(got[r])}")
      print(f"  on one process   {np.asarray(want[r])}")
    verdict = "matches" if matches else "DIFFERS FROM"
    print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  return 0 if matches else 1


if __name__ == "__main__":
  sys.exit(main())
