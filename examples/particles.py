"""Differentiates particles that move from rank to rank.

usage: mpiexec -n 4 python examples/particles.py

Particles deposit their mass on a periodic mesh, and are pushed from where it is
dense. After each step, `jaxmpi.route` takes each to the rank that holds its
cell. The gradient is that of the last density, by the first velocities.
"""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
STEPS, PRESSURE = 12, 0.02
CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


class Particles(NamedTuple):
  """A row for each. A row with no mass is spare room."""

  position: Array  # In cells.
  velocity: Array
  mass: Array


def cloud(position: Array, origin: Any) -> tuple[tuple[Array, ...], Array]:
  """Each particle's four cells, counted from `origin`, and their shares."""
  cell = jnp.floor(position)
  shares = jnp.prod(1 - jnp.abs((position - cell)[:, None] - CORNERS), -1)
  return jnp.unstack(
    cell.astype(int)[:, None] + CORNERS - origin, axis=-1
  ), shares


def deposit(
  p: Particles, shape: Any, origin: Any, pad: Callable[..., Array]
) -> Array:
  """Mass that falls in a halo goes to its owner, by the transpose of `pad`."""
  cells, shares = cloud(p.position, origin - 1)
  wide = jnp.zeros(np.add(shape, 2)).at[cells].add(p.mass[:, None] * shares)
  density: Array = jax.linear_transpose(pad, jnp.zeros(shape))(wide)[0]
  return density


def simulate(
  p: Particles,
  n: int,
  block: tuple[slice, ...],
  pad: Callable[..., Array],
  migrate: Callable[[Particles], Particles],
) -> Array:
  """Returns the last density in `block`. `pad` adds a ring of cells."""
  origin = np.array([part.start for part in block])
  shape = tuple(part.stop - part.start for part in block)

  def step(_: int, p: Particles) -> Particles:
    wide = pad(deposit(p, shape, origin, pad))
    slopes = wide[2:, 1:-1] - wide[:-2, 1:-1], wide[1:-1, 2:] - wide[1:-1, :-2]
    cells, shares = cloud(p.position, origin - 1)
    push = [jnp.sum(pad(slope)[cells] * shares, -1) for slope in slopes]
    velocity = p.velocity - PRESSURE * jnp.stack(push, -1)
    return migrate(Particles((p.position + velocity) % n, velocity, p.mass))

  p = jax.lax.fori_loop(0, STEPS, jaxmpi.checkpoint(step), migrate(p))
  return deposit(p, shape, origin, pad)


def owner(position: Array, grid: jaxmpi.Grid) -> Array:
  coords = [
    jnp.searchsorted(np.cumsum(counts[:-1]), x, "right")
    for counts, x in zip(grid.counts, position.T)
  ]
  return jnp.ravel_multi_index(coords, grid.dims, mode="clip")


def loss(
  velocity: Array, position: Array, grid: jaxmpi.Grid, capacity: int
) -> Array:
  """How uneven the mesh ends. This rank's particles may start anywhere."""

  def migrate(p: Particles) -> Particles:
    dest = jnp.where(p.mass > 0, owner(p.position, grid), MPI.PROC_NULL)
    return jaxmpi.route(p, dest, capacity=capacity)[0]

  p = Particles(position, velocity, jnp.ones(len(position)))
  density = simulate(p, grid.shape[0], grid.slices, grid.pad, migrate)
  return jaxmpi.sum_to_shared(jnp.sum(density**2))


def twin(velocity: Array, position: Array, n: int) -> Array:
  """The same loss on one process."""
  p = Particles(position, velocity, jnp.ones(len(position)))
  wrap = lambda u: jnp.pad(u, 1, "wrap")
  return jnp.sum(simulate(p, n, (slice(0, n),) * 2, wrap, lambda p: p) ** 2)


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=31, help="cells on a side")
  args = parser.parse_args()
  if args.size < (least := max(4, *MPI.Compute_dims(size, 2))):
    parser.error(f"--size must be at least {least} on {size} ranks")
  return args


def main() -> int:
  if rank > 0:  # Only rank 0 prints.
    sys.stdout = io.StringIO()
  with contextlib.redirect_stderr(sys.stdout if rank else sys.stderr):
    n = parse_args().size
  grid, count = jaxmpi.Grid((n, n), periodic=True), 4 * n * n
  random = np.random.default_rng(0)
  position, velocity = (
    random.uniform(0, n, (count, 2)),
    random.normal(0, 0.5, (count, 2)),
  )
  rows = jaxmpi.Blocks([len(part) for part in np.array_split(position, size)])
  capacity = 20 + 8 * int(np.prod(grid.block_shape))  # Twice the mean density.

  run = jax.jit(jax.value_and_grad(loss), static_argnums=(2, 3))
  value, gradient = run(
    velocity[rows.slices], position[rows.slices], grid, capacity
  )
  print(f"For {count} particles on {grid}, the loss is {value:.6e}")

  got = jaxmpi.allgatherv(gradient, rows.counts[0])
  want = jax.jit(jax.grad(twin), static_argnums=2)(velocity, position, n)
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  verdict = "matches" if error < 1e-9 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  return 0 if verdict == "matches" else 1


if __name__ == "__main__":
  sys.exit(main())
