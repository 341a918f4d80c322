"""Recovers the speed of sound underground from the waves that cross it.

usage: mpiexec -n 4 python examples/waveform_inversion.py --state run

The ranks form groups. Each simulates its own shots on a grid of its own, with
halos of width 2. The model and the memory of L-BFGS are spread over all ranks,
and `optax.lbfgs` works on them unchanged. Run it again with more iterations, on
any number of ranks, and it goes on from the saved state.
"""

import argparse
import contextlib
import functools
import io
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax import Array
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
SHOTS, DT = 8, 0.4  # A cell has length 1, and the speed is about 1.
GROUPS = 2 if size % 2 == 0 else 1

type Map = Callable[[Array], Array]


def make_survey(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """The true speed, each shot's source, and a ring of receivers."""
  y, x = np.mgrid[-1 : 1 : n * 1j, -1 : 1 : n * 1j]
  blob = lambda a, b, r: np.exp(-((np.hypot(x - a, y - b) / r) ** 4))
  speed = 1 + 0.1 * blob(-0.2, 0.15, 0.3) - 0.1 * blob(0.3, -0.25, 0.2)
  angles = 2 * np.pi * np.arange(SHOTS) / SHOTS
  sources = [blob(0.8 * np.cos(a), 0.8 * np.sin(a), 3 / n) for a in angles]
  return speed, np.stack(sources), 1.0 * (abs(np.hypot(x, y) - 0.8) < 2 / n)


def simulate(
  speed: Array, source: Array, receivers: Array, pad: Map, n: int
) -> Array:
  """What the receivers record of one shot. `pad` adds a halo of two cells."""

  def laplacian(u: Array) -> Array:
    wide, (rows, columns) = pad(u), u.shape
    weights = -1 / 12, 4 / 3, -5 / 2, 4 / 3, -1 / 12
    return sum(  # type: ignore[return-value]
      w * (wide[i : i + rows, 2:-2] + wide[2:-2, i : i + columns])
      for i, w in enumerate(weights)
    )

  @jaxmpi.checkpoint
  def step(waves: tuple[Array, Array], t: Array) -> tuple[Any, Array]:
    old, u = waves
    pulse = (1 - 2 * (t / 3 - 3) ** 2) * jnp.exp(-((t / 3 - 3) ** 2))
    new = 2 * u - old + DT**2 * (speed**2 * laplacian(u) + pulse * source)
    return (u, new), receivers * new

  calm = jnp.zeros_like(speed)
  return jax.lax.scan(step, (calm, calm), DT * jnp.arange(3 * n + 20))[1]


def record(
  speed: Array, sources: Any, receivers: Any, pad: Map, n: int
) -> Array:
  return jax.vmap(lambda s: simulate(speed, s, receivers, pad, n))(sources)


def make_misfit(n: int, model: jaxmpi.Grid) -> Map:
  """The misfit of all shots, as a function of this rank's block of `model`."""
  group = MPI.Intracomm(MPI.COMM_WORLD.Split(rank % GROUPS))
  grid = jaxmpi.Grid((n, n), comm=group)
  truth, sources, receivers = make_survey(n)
  run = functools.partial(
    record,
    sources=sources[rank % GROUPS :: GROUPS, *grid.slices],
    receivers=receivers[grid.slices],
    pad=lambda u: grid.pad(u, 2),
    n=n,
  )
  observed = jax.jit(run)(truth[grid.slices])
  # It brings each group the model. Its adjoint adds up the groups' gradients.
  cells = np.arange(n * n).reshape(n, n)
  plan = jaxmpi.Ghosts(cells[model.slices].ravel(), cells[grid.slices].ravel())

  def misfit(block: Array) -> Array:
    speed = plan.gather(block.ravel()).reshape(grid.block_shape)
    return jaxmpi.sum_to_shared(jnp.sum((run(speed) - observed) ** 2))

  return misfit


def twin(speed: Array) -> Array:
  """The same misfit on one process."""
  n = len(speed)
  truth, sources, receivers = map(jnp.asarray, make_survey(n))
  run = lambda c: record(c, sources, receivers, lambda u: jnp.pad(u, 2), n)
  return jnp.sum((run(speed) - run(truth)) ** 2)


def invert(
  misfit: Map, model: jaxmpi.Grid, args: argparse.Namespace
) -> tuple[Array, dict[int, Array]]:
  """Returns the whole speed on rank 0, and the loss at each iteration."""
  lbfgs, loss = optax.lbfgs(), jaxmpi.on_blocks(misfit, model, None)
  bounded = lambda x: 1 + 0.3 * jnp.tanh(x)  # It keeps the steps stable.
  objective = lambda x: loss(bounded(x))

  def start() -> Any:
    x = jnp.zeros(model.shape)
    return x, lbfgs.init(x)

  def update(state: Any) -> tuple[Any, Array]:
    x, memory = state
    value, grad = optax.value_and_grad_from_state(objective)(x, state=memory)
    change, memory = lbfgs.update(
      grad, memory, x, value=value, grad=grad, value_fn=objective
    )
    return (x + change, memory), value

  spec = lambda leaf: model if leaf.shape[-2:] == model.shape else None
  specs = jax.tree.map(spec, jax.eval_shape(start))
  step = jax.jit(jaxmpi.on_global(update, (specs,), (specs, None)))
  run = {"state": jaxmpi.on_global(start, (), specs)(), "done": 0}
  run_specs, losses = {"state": specs, "done": None}, {}
  if args.state and MPI.COMM_WORLD.bcast((args.state / "jaxmpi.json").exists()):
    run = jaxmpi.restore(args.state, run, run_specs)
  for i in range(run["done"] + 1, args.iterations + 1):
    state, losses[i] = step(run["state"])
    print(f"iteration {i}/{args.iterations}: loss {losses[i]:.3e}", flush=True)
    run = {"state": state, "done": i}
    if args.state:
      jaxmpi.save(args.state, run, run_specs)
  return model.gather(bounded(run["state"][0]), 0), losses


def plot(path: pathlib.Path, found: Array, losses: dict[int, Array]) -> None:
  from matplotlib.figure import Figure  # Only rank 0 needs it.

  figure = Figure(figsize=(10, 3), dpi=90, layout="constrained")
  left, middle, right = figure.subplots(1, 3)
  truth = make_survey(len(found))[0]
  for axes, field, title in (left, truth, "True"), (middle, found, "Recovered"):
    image = axes.imshow(field, vmin=0.88, vmax=1.12, cmap="RdBu_r")
    axes.set(title=f"{title} speed", xticks=[], yticks=[])
  figure.colorbar(image, ax=[left, middle])
  right.semilogy(list(losses), list(losses.values()))
  right.set(title="Misfit", xlabel="Iteration")
  figure.savefig(path)


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=48, help="cells on a side")
  parser.add_argument("--iterations", type=int, default=25, help="in all")
  parser.add_argument("--state", type=pathlib.Path, help="a folder to save in")
  parser.add_argument(
    "--figure",
    type=pathlib.Path,
    default="waveform_inversion.png",
    help="to save",
  )
  args = parser.parse_args()
  if args.size < (least := max(12, 2 * max(MPI.Compute_dims(size, 2)))):
    parser.error(f"--size must be at least {least} on {size} ranks")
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
  model = jaxmpi.Grid((args.size, args.size))
  misfit = make_misfit(args.size, model)

  got = model.allgather(jax.jit(jax.grad(misfit))(jnp.ones(model.block_shape)))
  want = jax.jit(jax.grad(twin))(jnp.ones(model.shape))
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  verdict = "matches" if error < 1e-10 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  if verdict != "matches":
    return 1

  found, losses = invert(misfit, model, args)
  if rank == 0:
    plot(args.figure, found, losses)
    print(f"See {args.figure}")
  return 0


if __name__ == "__main__":
  sys.exit(main())
