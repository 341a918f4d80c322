"""Recovers the diffusivity of a plate from how heat spreads through it.

usage: mpiexec -n 4 python examples/heat_inversion.py

Each rank holds a block of the grid, and trades halos with its neighbours on a
Cartesian communicator. The blocks need not be equal. Adam fits the diffusivity
to the temperatures at the end of a few experiments.
"""

import argparse
import contextlib
import functools
import io
import pathlib
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax import Array
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(size, 2))
EXPERIMENTS, SEGMENTS, STEPS = 4, 4, 4  # Time steps in each segment.

# Gives the cells just before and just after a block, along axis -2 or -1.
type Halo = Callable[[Array, int], tuple[Array, Array]]


def edges(u: Array, axis: int) -> tuple[Array, Array]:
  """The halo on one process. It repeats the edges, which insulates them."""
  return jax.lax.index_in_dim(u, 0, axis), jax.lax.index_in_dim(u, -1, axis)


def exchange(u: Array, axis: int) -> tuple[Array, Array]:
  """The halo from the neighbours. Where there is none, the edge comes back."""
  first, last = edges(u, axis)
  lower, upper = grid.Shift(axis + 2, 1)
  before = jaxmpi.sendrecv(last, first, source=lower, dest=upper, comm=grid)
  after = jaxmpi.sendrecv(first, last, source=upper, dest=lower, comm=grid)
  return before, after


def simulate(
  diffusivity: Array,
  u: Array,
  halo: Halo,
  segments: int = SEGMENTS,
  steps: int = STEPS,
) -> Array:
  """Advances temperatures `u`. It is stable for diffusivities from 0 to 1."""

  def pairs(x: Array, axis: int) -> tuple[Array, Array]:
    """The values on the two sides of each face between cells."""
    before, after = halo(x, axis)
    return jnp.concatenate([before, x], axis), jnp.concatenate([x, after], axis)

  rate = {axis: jnp.add(*pairs(diffusivity, axis)) / 8 for axis in (-2, -1)}

  def step(_: int, u: Array) -> Array:
    flux = {axis: rate[axis] * jnp.subtract(*pairs(u, axis)) for axis in rate}
    return u - sum(jnp.diff(flux[axis], axis=axis) for axis in flux)

  # The backward pass keeps one state for each segment, and replays the rest.
  @jaxmpi.checkpoint
  def segment(_: int, u: Array) -> Array:
    return jax.lax.fori_loop(0, steps, step, u)

  return jax.lax.fori_loop(0, segments, segment, u)


def misfit(diffusivity: Array, start: Array, end: Array, halo: Halo) -> Array:
  return jnp.sum((simulate(diffusivity, start, halo) - end) ** 2)


def loss(diffusivity: Array, start: Array, end: Array) -> Array:
  """The misfit of the whole plate, given this rank's blocks."""
  local = misfit(diffusivity, start, end, exchange)
  return jaxmpi.sum_to_shared(local, comm=grid)


def block(n: int, of_rank: int) -> tuple[slice, slice]:
  """The rows and columns that a rank holds of an n by n grid."""
  rows, columns = (
    slice(n * i // parts, n * (i + 1) // parts)
    for i, parts in zip(grid.Get_coords(of_rank), grid.dims)
  )
  return rows, columns


def assemble(x: Array, n: int) -> np.ndarray:
  """The whole grid, from each rank's block `x`."""
  index = np.arange(n * n).reshape(n, n)
  cells = [index[block(n, r)].ravel() for r in range(size)]
  joined = jaxmpi.allgatherv(x.ravel(), [len(c) for c in cells], comm=grid)
  return np.asarray(joined)[np.argsort(np.concatenate(cells))].reshape(n, n)


def make_plate(n: int) -> tuple[Array, Array]:
  """A diffusivity with a slow ring and a fast spot, and first temperatures."""
  y, x = np.mgrid[0 : 1 : n * 1j, 0 : 1 : n * 1j]
  ring = np.exp(-(((np.hypot(x - 0.42, y - 0.55) - 0.24) / 0.06) ** 2))
  spot = np.exp(-((np.hypot(x - 0.78, y - 0.2) / 0.11) ** 2))
  angle = np.arange(EXPERIMENTS)[:, None, None] * np.pi / EXPERIMENTS
  stripes = np.sin(0.5 * n * (x * np.cos(angle) + y * np.sin(angle)))
  return jnp.asarray(0.5 - 0.35 * ring + 0.4 * spot), jnp.asarray(stripes)


def plot(
  truth: Array, found: np.ndarray, losses: list[float], path: pathlib.Path
) -> None:
  from matplotlib.figure import Figure  # Only rank 0 needs it.

  figure = Figure(figsize=(10, 3), dpi=90, layout="constrained")
  left, middle, right = figure.subplots(1, 3)
  for axes, field, title in (left, truth, "True"), (middle, found, "Recovered"):
    image = axes.imshow(field, vmin=0.1, vmax=0.9, origin="lower")
    axes.set(title=f"{title} diffusivity", xticks=[], yticks=[])
  figure.colorbar(image, ax=[left, middle])
  right.semilogy(losses)
  right.set(title="Loss", xlabel="Iteration")
  figure.savefig(path)


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=53, help="cells on a side")
  parser.add_argument("--iterations", type=int, default=40, help="of Adam")
  parser.add_argument(
    "--figure", type=pathlib.Path, default="heat_inversion.png", help="to save"
  )
  args = parser.parse_args()
  if args.size < (least := max(2, *grid.dims)):
    parser.error(f"--size must be at least {least} on {size} ranks")
  if args.iterations < 1:
    parser.error("--iterations must be at least 1")
  if args.figure.suffix.lower() not in (".png", ".pdf", ".svg"):
    parser.error("--figure must end in .png, .pdf or .svg")
  if not args.figure.parent.is_dir():
    parser.error(f"--figure: there is no folder {args.figure.parent}")
  return args


def main() -> int:
  if rank > 0:  # Only rank 0 prints.
    sys.stdout = io.StringIO()
  with contextlib.redirect_stderr(sys.stdout if rank else sys.stderr):
    args = parse_args()
  n = args.size
  truth, start = make_plate(n)
  end = jax.jit(simulate, static_argnums=2)(truth, start, edges)
  guess, mine = jnp.full((n, n), 0.5), block(n, rank)
  data = start[:, *mine], end[:, *mine]
  value_and_grad = jax.jit(jax.value_and_grad(loss))

  got = assemble(value_and_grad(guess[mine], *data)[1], n)
  twin = functools.partial(misfit, halo=edges)
  want = jax.jit(jax.grad(twin))(guess, start, end)
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  verdict = "matches" if error < 1e-10 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  if verdict != "matches":
    return 1

  adam = optax.adam(0.03, b1=0.8)  # Cell by cell, so it needs no messages.

  @jax.jit
  def update(x: Array, state: optax.OptState, gradient: Array) -> tuple:
    change, state = adam.update(gradient, state)
    return jnp.clip(x + change, 0, 1), state

  diffusivity, losses = guess[mine], []
  state = adam.init(diffusivity)
  for i in range(1, args.iterations + 1):
    value, gradient = value_and_grad(diffusivity, *data)
    diffusivity, state = update(diffusivity, state, gradient)
    losses.append(float(value))
    if i == 1 or i % 10 == 0 or i == args.iterations:
      print(f"iteration {i}/{args.iterations}: loss {value:.3e}", flush=True)

  found = assemble(diffusivity, n)
  error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
  print(f"The diffusivity is {error:.1%} from the truth. See {args.figure}")
  if rank == 0:
    plot(truth, found, losses, args.figure)
  return 0


if __name__ == "__main__":
  sys.exit(main())
