"""Recovers the diffusivity of a plate from how heat spreads through it.

usage: mpiexec -n 4 python examples/heat_inversion.py

Each rank holds a block of a `jaxmpi.Grid`, which pads it with a halo from its
neighbours. Adam fits the diffusivity to the temperatures at the end of a few
experiments.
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
EXPERIMENTS, SEGMENTS, STEPS = 4, 4, 4  # Time steps in each segment.

# Puts a ring of cells around the last two axes.
type Pad = Callable[[Array], Array]


def pad_whole(u: Array) -> Array:
  """For one process. It repeats the edges, which insulates them."""
  return jnp.pad(u, [(0, 0)] * (u.ndim - 2) + [(1, 1)] * 2, "edge")


def simulate(
  diffusivity: Array,
  u: Array,
  pad: Pad,
  segments: int = SEGMENTS,
  steps: int = STEPS,
) -> Array:
  """Advances temperatures `u`. It is stable for diffusivities from 0 to 1."""

  def neighbours(x: Array) -> list[Array]:
    wide = pad(x)
    rows, columns = wide[..., 1:-1, :], wide[..., :, 1:-1]
    return [
      rows[..., :-2],
      rows[..., 2:],
      columns[..., :-2, :],
      columns[..., 2:, :],
    ]

  rates = [(diffusivity + other) / 8 for other in neighbours(diffusivity)]

  def step(_: int, u: Array) -> Array:
    return u + sum(rate * (v - u) for rate, v in zip(rates, neighbours(u)))

  # The backward pass keeps one state for each segment, and replays the rest.
  @jaxmpi.checkpoint
  def segment(_: int, u: Array) -> Array:
    return jax.lax.fori_loop(0, steps, step, u)

  return jax.lax.fori_loop(0, segments, segment, u)


def misfit(diffusivity: Array, start: Array, end: Array, pad: Pad) -> Array:
  return jnp.sum((simulate(diffusivity, start, pad) - end) ** 2)


def loss(
  diffusivity: Array, start: Array, end: Array, grid: jaxmpi.Grid
) -> Array:
  """The misfit of the whole plate, given this rank's blocks."""
  pad = functools.partial(grid.pad, mode="edge")
  return jaxmpi.sum_to_shared(misfit(diffusivity, start, end, pad))


def make_plate(n: int) -> tuple[Array, Array]:
  """A diffusivity with a slow ring and a fast spot, and first temperatures."""
  y, x = np.mgrid[0 : 1 : n * 1j, 0 : 1 : n * 1j]
  ring = np.exp(-(((np.hypot(x - 0.42, y - 0.55) - 0.24) / 0.06) ** 2))
  spot = np.exp(-((np.hypot(x - 0.78, y - 0.2) / 0.11) ** 2))
  angle = np.arange(EXPERIMENTS)[:, None, None] * np.pi / EXPERIMENTS
  stripes = np.sin(0.5 * n * (x * np.cos(angle) + y * np.sin(angle)))
  return jnp.asarray(0.5 - 0.35 * ring + 0.4 * spot), jnp.asarray(stripes)


def plot(
  truth: Array, found: Array, losses: list[float], path: pathlib.Path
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
  if args.size < (least := max(2, *MPI.Compute_dims(size, 2))):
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
  end = jax.jit(simulate, static_argnums=2)(truth, start, pad_whole)
  grid = jaxmpi.Grid((n, n))
  guess, mine = jnp.full((n, n), 0.5), grid.slices
  data = start[:, *mine], end[:, *mine]
  value_and_grad = jax.jit(
    jax.value_and_grad(functools.partial(loss, grid=grid))
  )

  got = grid.allgather(value_and_grad(guess[mine], *data)[1])
  twin = functools.partial(misfit, pad=pad_whole)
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

  found = grid.allgather(diffusivity)
  error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
  print(f"The diffusivity is {error:.1%} from the truth. See {args.figure}")
  if rank == 0:
    plot(truth, found, losses, args.figure)
  return 0


if __name__ == "__main__":
  sys.exit(main())
