"""Measures JAX's `cg` under `on_global`, beside conjugate gradients by hand.

usage: mpiexec -n 2 -bind-to core python benchmarks/on_global.py

It also lowers and compiles one rank's program for up to 1,000 ranks. For that
it tells jaxmpi that its communicator is larger, so nothing of it can run.
"""

import dataclasses
import functools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from _timing import COMM, seconds
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

import jaxmpi
from jaxmpi._runtime import communicators

STEPS, TURNS = 100, 15

type Map = Callable[[Array], Array]


def show(text: str) -> None:
  if COMM.rank == 0:
    print(text, flush=True)


def operator(pad: Map, u: Array) -> Array:
  wide = pad(u)
  return (
    4 * u - wide[:-2, 1:-1] - wide[2:, 1:-1] - wide[1:-1, :-2] - wide[1:-1, 2:]
  )


def by_hand(grid: jaxmpi.Grid, b: Array) -> Array:
  def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
    u, r, p, rr, count = state
    q = operator(grid.pad, p)
    alpha = rr / jaxmpi.vdot(p, q)
    u, r = u + alpha * p, r - alpha * q
    new = jaxmpi.vdot(r, r)
    return u, r, r + new / rr * p, new, count + 1

  first = jaxmpi.vdot(b, b)
  goes_on = lambda state: (state[3] > 1e-20 * first) & (state[4] < STEPS)
  return lax.while_loop(goes_on, step, (jnp.zeros_like(b), b, b, first, 0))[0]


def solve(A: Map, b: Array) -> Array:
  u: Array = cg(A, b, tol=1e-10, maxiter=STEPS)[0]
  return u


def by_on_global(grid: jaxmpi.Grid, b: Array) -> Array:
  A = jaxmpi.on_blocks(functools.partial(operator, grid.pad), grid, grid)
  return jaxmpi.on_global(functools.partial(solve, A), grid, grid)(b)


def on_one_process(grid: jaxmpi.Grid, b: Array) -> Array:
  return solve(functools.partial(operator, lambda u: jnp.pad(u, 1)), b)


def compiled(
  f: Callable[..., Array], grid: jaxmpi.Grid
) -> tuple[Any, float, float]:
  """The program, and the least seconds to lower it and to compile it."""
  times = []
  for _ in range(3):
    jax.clear_caches()
    start = time.process_time()
    lowered = jax.jit(functools.partial(f, grid)).lower(
      np.zeros(grid.block_shape)
    )
    middle = time.process_time()
    program = lowered.compile()
    times.append((middle - start, time.process_time() - middle))
  lower, build = np.min(times, 0)
  return program, lower, build


def reductions_in_a_step(program: Any) -> int:
  loops = program.as_text().partition("ENTRY")[0]
  return len(re.findall('custom_call_target="jaxmpi_(Allreduce|Bcast)"', loops))


def against_hand() -> None:
  for n in 64, 512:
    grid = jaxmpi.Grid((2 * n, n))
    b = jnp.asarray(np.random.default_rng(COMM.rank).random(grid.block_shape))
    ours, *costs = compiled(by_on_global, grid)
    hand, alone = compiled(by_hand, grid)[0], compiled(on_one_process, grid)[1:]
    np.testing.assert_allclose(ours(b), hand(b), 1e-6)
    ratio = statistics.median(
      seconds(lambda: ours(b)) / seconds(lambda: hand(b)) for _ in range(TURNS)
    )
    used = [f.memory_analysis() for f in (ours, hand)]
    memory = [m.temp_size_in_bytes + 2 * m.output_size_in_bytes for m in used]
    show(
      f"cg on blocks of {n} x {n}: {ratio:.2f} of the time by hand, "
      f"{memory[0] / memory[1]:.2f} of the memory, "
      f"{reductions_in_a_step(ours)} reductions a step for "
      f"{reductions_in_a_step(hand)}. It traces and "
      f"compiles in {sum(costs) / sum(alone):.2f} of the time on one process"
    )


def stencil_and_fft(grid: jaxmpi.Grid, b: Array) -> Array:
  f = lambda b: jnp.fft.fft2(on_one_process(grid, b)).real
  return jaxmpi.on_global(f, grid, grid)(b)


def growth() -> None:
  for f in by_on_global, stencil_and_fft:
    for dims in (2, 2), (10, 10), (40, 25):
      size = dims[0] * dims[1]
      larger = dataclasses.replace(
        communicators.default, cache={}, size=size, rank=size // 2 + 1
      )
      with mock.patch.object(communicators, "default", larger):
        _, lower, build = compiled(
          f, jaxmpi.Grid(np.multiply(dims, 64).tolist(), dims=dims)
        )
      show(
        f"{f.__name__} for {size} ranks: lowers in {lower:.2f} s, "
        f"compiles in {build:.2f} s"
      )


if __name__ == "__main__":
  jax.config.update("jax_enable_x64", True)
  against_hand()
  growth()
