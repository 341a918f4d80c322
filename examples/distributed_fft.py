"""Shapes a laser beam so that it focuses inside a nonlinear medium.

usage: mpiexec -n 4 python examples/distributed_fft.py

The split-step method solves the nonlinear Schrödinger equation. Each rank holds
a slab of rows, and a 2-D FFT transposes the slabs with one `alltoall`. Gradient
ascent finds the phase mask that puts the most power on a target.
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
WIDTH, STEPS, STEP_LENGTH = 12.0, 10, 0.1


def transpose(slab: Array) -> Array:
  """This rank's rows of the transpose of the whole square grid."""
  rows, n = slab.shape
  tiles = slab.reshape(rows, size, rows).swapaxes(0, 1)  # One for each rank.
  return jaxmpi.alltoall(tiles).reshape(n, rows).T


def fft2(slab: Array) -> Array:
  """The spectrum is left transposed, which saves a second `alltoall`."""
  return jnp.fft.fft(transpose(jnp.fft.fft(slab)))


def ifft2(slab: Array) -> Array:
  return jnp.fft.ifft(transpose(jnp.fft.ifft(slab)))


def power_on_target(
  phase: Array,
  fields: np.ndarray,
  fft2: Callable[[Array], Array],
  ifft2: Callable[[Array], Array],
) -> Array:
  beam, target, k_squared = fields
  diffraction = jnp.exp(-0.5j * STEP_LENGTH * k_squared)

  @jaxmpi.checkpoint  # Replays the transposes instead of saving them.
  def step(_: int, u: Array) -> Array:
    u *= jnp.exp(1j * STEP_LENGTH * (u * u.conj()).real)
    return ifft2(diffraction * fft2(u))

  u = jax.lax.fori_loop(0, STEPS, step, beam * jnp.exp(1j * phase))
  return jnp.sum(target * (u * u.conj()).real)


@jax.jit
@jax.value_and_grad
def power(phase: Array, fields: np.ndarray) -> Array:
  """The power on the whole target, given this rank's slabs."""
  return jaxmpi.sum_to_shared(power_on_target(phase, fields, fft2, ifft2))


@jax.jit
@jax.grad
def twin(phase: Array, fields: np.ndarray) -> Array:
  return power_on_target(phase, fields, jnp.fft.fft2, jnp.fft.ifft2)


def make_fields(n: int) -> np.ndarray:
  """The beam, the target, and |k|², which is its own transpose."""
  y, x = (np.mgrid[:n, :n] / n - 0.5) * WIDTH
  k = 2 * np.pi * np.fft.fftfreq(n, WIDTH / n)
  beam = np.exp(-(x**2 + y**2) / 8)
  target = np.exp(-(((x - 1) ** 2 + (y - 0.5) ** 2) ** 2))
  return np.stack([beam, target, k[:, None] ** 2 + k**2])


def parse_args() -> argparse.Namespace:
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  parser.add_argument("--size", type=int, default=96, help="cells on a side")
  parser.add_argument("--iterations", type=int, default=30, help="of ascent")
  args = parser.parse_args()
  if args.size < 4 or args.size % size:
    parser.error(f"--size must be at least 4, and a multiple of {size} ranks")
  if args.iterations < 1:
    parser.error("--iterations must be at least 1")
  return args


def main() -> int:
  if rank > 0:  # Only rank 0 prints.
    sys.stdout = io.StringIO()
  with contextlib.redirect_stderr(sys.stdout if rank else sys.stderr):
    args = parse_args()
  n = args.size
  mine = slice(rank * n // size, (rank + 1) * n // size)
  fields, flat = make_fields(n), jnp.zeros((n, n))
  phase, slabs = flat[mine], fields[:, mine]

  got = np.concatenate(jaxmpi.allgather(power(phase, slabs)[1]))
  want = twin(flat, fields)
  error = np.linalg.norm(got - want) / np.linalg.norm(want)
  verdict = "matches" if error < 1e-10 else "DIFFERS FROM"
  print(f"The gradient {verdict} one process's: relative error {error:.1e}")
  if verdict != "matches":
    return 1

  for i in range(1, args.iterations + 1):
    value, gradient = power(phase, slabs)
    phase += 0.5 * gradient
    if i == 1 or i % 5 == 0 or i == args.iterations:
      share = value / np.sum(fields[0] ** 2)
      print(f"iteration {i}/{args.iterations}: {share:.1%} hits", flush=True)
  return 0


if __name__ == "__main__":
  sys.exit(main())
