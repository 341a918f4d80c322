"""Trains a network whose layers are split among the ranks.

usage: mpiexec -n 4 python examples/pipeline.py

Each rank runs a different program. The first reads the inputs, the last scores
the outputs, and microbatches flow between them by `send` and `recv`. Nothing
here sends a gradient: `jax.grad` runs the pipeline backwards.
"""

import argparse
import contextlib
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

import jaxmpi

jax.config.update("jax_enable_x64", True)
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
first, last = rank == 0, rank == size - 1
MICROBATCHES, SAMPLES, WIDTH = 4, 64, 16  # Samples in each microbatch.


def apply_layers(layers: Array, x: Array) -> Array:
  for matrix in layers:
    x += jnp.tanh(x @ matrix)
  return x


def loss(layers: Array, inputs: Array | None, targets: Array | None) -> Array:
  """The network's loss, given this rank's layers, and its data if any."""

  def microbatch(total: Array, data: tuple) -> tuple[Array, None]:
    x, target = data
    if not first:
      x = jaxmpi.recv(jnp.zeros((SAMPLES, WIDTH)), source=rank - 1)
    x = apply_layers(layers, x)
    if last:
      total += jnp.mean((x - target) ** 2)
    else:
      jaxmpi.send(x, dest=rank + 1)
    return total, None

  data = inputs, targets
  total, _ = jax.lax.scan(microbatch, jnp.zeros(()), data, length=MICROBATCHES)
  return jaxmpi.sum_to_shared(total / MICROBATCHES)


def twin(layers: Array, inputs: Array, targets: Array) -> Array:
  """The same loss on one process, given all layers."""
  return jnp.mean((apply_layers(layers, inputs) - targets) ** 2)


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=10, help="layers in all")
  parser.add_argument("--iterations", type=int, default=200, help="of descent")
  args = parser.parse_args()
  if args.size < size:
    parser.error(f"--size must be at least {size}, a layer for each rank")
  if args.iterations < 1:
    parser.error("--iterations must be at least 1")
  return args


def main() -> int:
  if rank > 0:  # Only rank 0 prints.
    sys.stdout = io.StringIO()
  with contextlib.redirect_stderr(sys.stdout if rank else sys.stderr):
    args = parse_args()
  rng = np.random.default_rng(0)
  network = rng.normal(0, 0.1 / args.size, (args.size, WIDTH, WIDTH))
  inputs = rng.normal(size=(MICROBATCHES, SAMPLES, WIDTH))
  targets = np.sin(np.roll(inputs, 1, axis=-1))
  mine = slice(rank * args.size // size, (rank + 1) * args.size // size)
  layers = network[mine]
  data = inputs if first else None, targets if last else None
  value_and_grad = jax.jit(jax.value_and_grad(loss))

  got = value_and_grad(layers, *data)[1]
  want = jax.jit(jax.grad(twin))(network, inputs, targets)[mine]
  error = jaxmpi.norm(got - want) / jaxmpi.norm(want)
  verdict = "matches" if error < 1e-10 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  if verdict != "matches":
    return 1

  for i in range(1, args.iterations + 1):
    value, gradient = value_and_grad(layers, *data)
    layers = layers - 2 / args.size * gradient
    if i == 1 or i % 25 == 0 or i == args.iterations:
      print(f"iteration {i}/{args.iterations}: loss {value:.3e}", flush=True)
  return 0


if __name__ == "__main__":
  sys.exit(main())
