"""Trains one network on data that is split among the ranks.

usage: mpiexec -n 4 python examples/data_parallel.py

The weights and the loss are shared: every rank has a copy. Batch normalization
takes its statistics over all ranks, so training does not depend on how the
samples are split. The network learns to tell two spirals apart.
"""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax import Array
from jax.flatten_util import ravel_pytree
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
WIDTHS = (2, 32, 32, 1)

type Weights = list[tuple[np.ndarray, np.ndarray]]


def global_mean(x: Array) -> Array:
  """The mean over the samples of all ranks. It will meet local data."""
  total, count = jaxmpi.allreduce((x.sum(0), float(len(x))))
  return total / count


def sample_losses(
  weights: Weights, x: Array, labels: Array, mean: Callable[[Array], Array]
) -> Array:
  for matrix, bias in weights[:-1]:
    x = x @ matrix
    x -= mean(x)
    x = jnp.tanh(x / jnp.sqrt(mean(x**2) + 1e-5) + bias)
  matrix, bias = weights[-1]
  return optax.sigmoid_binary_cross_entropy((x @ matrix + bias)[:, 0], labels)


def loss(weights: Weights, x: Array, labels: Array) -> Array:
  """The mean loss of all samples, given this rank's."""
  # Without from_shared, each rank would get only its own samples' gradient.
  losses = sample_losses(jaxmpi.from_shared(weights), x, labels, global_mean)
  total, count = jaxmpi.sum_to_shared((losses.sum(), float(len(x))))
  return total / count


def twin(weights: Weights, x: Array, labels: Array) -> Array:
  """The same loss on one process, given all samples."""
  return sample_losses(weights, x, labels, lambda x: x.mean(0)).mean()


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=1001, help="samples in all")
  parser.add_argument("--iterations", type=int, default=200, help="of Adam")
  args = parser.parse_args()
  if args.size < (least := max(2, size)):
    parser.error(f"--size must be at least {least} on {size} ranks")
  if args.iterations < 1:
    parser.error("--iterations must be at least 1")
  return args


def main() -> int:
  if rank > 0:  # Only rank 0 prints.
    sys.stdout = io.StringIO()
  with contextlib.redirect_stderr(sys.stdout if rank else sys.stderr):
    args = parse_args()
  rng = np.random.default_rng(0)  # One seed, so that the copies start equal.
  weights = [
    (rng.normal(size=(m, n)) / np.sqrt(m), rng.normal(size=n))
    for m, n in zip(WIDTHS, WIDTHS[1:])
  ]
  labels, radius = np.arange(args.size) % 2, np.linspace(0.1, 1, args.size)
  angle = 9 * radius + np.pi * labels + rng.normal(0, 0.3, args.size)
  x = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)
  batch = np.array_split(x, size)[rank], np.array_split(labels, size)[rank]
  value_and_grad = jax.jit(jax.value_and_grad(loss))

  got, _ = ravel_pytree(value_and_grad(weights, *batch)[1])
  want, _ = ravel_pytree(jax.jit(jax.grad(twin))(weights, x, labels))
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  error = jaxmpi.allreduce(error, MPI.MAX)
  verdict = "matches" if error < 1e-10 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  if verdict != "matches":
    return 1

  # Every rank has the whole gradient, so even its norm needs no messages.
  optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.02))

  @jax.jit
  def update(weights: Weights, state: optax.OptState, grads: Weights) -> tuple:
    change, state = optimizer.update(grads, state)
    return optax.apply_updates(weights, change), state

  state = optimizer.init(weights)
  for i in range(1, args.iterations + 1):
    value, gradient = value_and_grad(weights, *batch)
    weights, state = update(weights, state, gradient)
    if i == 1 or i % 25 == 0 or i == args.iterations:
      print(f"iteration {i}/{args.iterations}: loss {value:.3e}", flush=True)
  return 0


if __name__ == "__main__":
  sys.exit(main())
