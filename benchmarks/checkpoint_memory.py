"""Measures the memory of a long simulation's gradient, three ways.

usage: mpiexec -n 2 python benchmarks/checkpoint_memory.py

Each step is a distributed FFT and its inverse, with an `alltoall` in each. The
steps are checkpointed, and so are segments of them. The baseline is the same
loop with the `alltoall` left out. Memory is what XLA assigns to the compiled
gradient, so nothing needs to run. The run fails if replay exceeds the limit.
"""

import argparse
import resource
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

import jaxmpi

LIMIT = 1.25
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

type Map = Callable[[Array], Array]

# For each variant, its checkpoint and its exchange of tiles.
VARIANTS: dict[str, tuple[Callable[[Map], Map], Map]] = {
  "no communication": (jax.checkpoint, lambda tiles: tiles),
  "jaxmpi.checkpoint": (jaxmpi.checkpoint, jaxmpi.alltoall),
  "jax.checkpoint": (jax.checkpoint, jaxmpi.alltoall),
}


def _repeat(count: int, f: Map) -> Map:
  return lambda u: jax.lax.fori_loop(0, count, lambda _, u: f(u), u)


def _gradient(variant: str, steps: int, state: Array) -> jax.stages.Compiled:
  checkpoint, exchange = VARIANTS[variant]
  rows, n = state.shape
  damping = np.exp(-0.01 * np.fft.fftfreq(n) ** 2).astype(np.float32)

  def transpose(slab: Array) -> Array:
    tiles = slab.reshape(rows, size, rows).swapaxes(0, 1)
    return exchange(tiles).reshape(n, rows).T

  def step(u: Array) -> Array:
    u = jnp.fft.fft(transpose(jnp.fft.fft(u))) * damping
    u = jnp.fft.ifft(transpose(jnp.fft.ifft(u)))
    return u * jnp.exp(0.001j * (u * u.conj()).real)

  simulate = _repeat(steps, checkpoint(_repeat(steps, checkpoint(step))))
  loss = lambda u: jnp.sum(simulate(u).real ** 2)
  return jax.jit(jax.grad(loss)).lower(state).compile()


def _assigned(gradient: jax.stages.Compiled) -> int:
  stats = gradient.memory_analysis()
  assert stats is not None
  return (
    stats.temp_size_in_bytes
    + stats.argument_size_in_bytes
    + stats.output_size_in_bytes
  )


def _peak_rss() -> int:
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # On Linux.


def main() -> int:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=120, help="cells on a side")
  parser.add_argument(
    "--steps", type=int, default=100, help="segments, and steps in each"
  )
  parser.add_argument(
    "--run", choices=VARIANTS, help="run one variant, and show its peak RSS"
  )
  args = parser.parse_args()
  if args.size < 1 or args.size % size:
    parser.error(f"--size must be a positive multiple of {size} ranks")
  if args.steps < 1:
    parser.error("--steps must be at least 1")
  state = jnp.ones((args.size // size, args.size), jnp.complex64)

  def show(label: str, count: int, note: str = "") -> None:
    if rank == 0:
      copies = f"{count / state.nbytes:7.0f} states"
      print(f"{label:19}{count / 2**20:8.1f} MiB {copies}{note}", flush=True)

  if args.run:
    gradient = _gradient(args.run, args.steps, state)
    show("assigned by XLA", _assigned(gradient))
    before = _peak_rss()
    gradient(state).block_until_ready()
    show("rise in peak RSS", _peak_rss() - before)
    return 0

  memory = {v: _assigned(_gradient(v, args.steps, state)) for v in VARIANTS}
  ratios = {v: memory[v] / memory["no communication"] for v in VARIANTS}
  for variant in VARIANTS:
    show(variant, memory[variant], f"{ratios[variant]:8.2f} of the first")
  return int(ratios["jaxmpi.checkpoint"] > LIMIT)


if __name__ == "__main__":
  sys.exit(main())
