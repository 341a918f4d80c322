"""Times the gradient of a `while_loop` beside Equinox's checkpointed loop.

usage: python benchmarks/reverse_while.py

Both hold the same number of states, and neither knows the number of steps when
it compiles. Memory is what XLA assigns to temporary buffers.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TURNS = 7
STATES = jax.config.jax_while_loop_states
LOOPS: dict[str, Callable[..., Any]] = {
  "fork": lax.while_loop,
  "Equinox": functools.partial(
    equinox.internal.while_loop, kind="checkpointed", checkpoints=STATES
  ),
}

type Step = Callable[[Array, Array], Array]


def _heat(k: Array, u: Array) -> Array:
  return u + 0.01 * k * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1) - u**3)


# A step, the shape of its parameters, and that of its state.
PROBLEMS: dict[str, tuple[Step, tuple[int, ...], tuple[int, ...]]] = {
  "pendulum, 2": (lambda k, y: y + 1e-3 * k * jnp.sin(y[::-1]), (2,), (2,)),
  "heat, 16,384": (_heat, (16384,), (16384,)),
  "neural ODE, 16 x 64": (
    lambda w, y: y + 1e-3 * jnp.tanh(y @ w[0]) @ w[1],
    (2, 64, 64),
    (16, 64),
  ),
}


def _loss(loop: Any, step: Step, k: Array, y: Array, steps: Array) -> Array:
  body = lambda state: (state[0] + 1, step(k, state[1]))
  return jnp.sum(loop(lambda state: state[0] < steps, body, (0, y))[1] ** 2)


def _seconds(run: Callable[[], object]) -> float:
  calls, start = 0, time.perf_counter()
  while (elapsed := time.perf_counter() - start) < 0.05:
    jax.block_until_ready(run())
    calls += 1
  return elapsed / calls


def main() -> None:
  random = np.random.default_rng(0)
  for name, steps in itertools.product(PROBLEMS, (100, 10_000)):
    step, *shapes = PROBLEMS[name]
    args = [jnp.asarray(random.uniform(0, 0.2, shape)) for shape in shapes]
    args.append(jnp.int32(steps))
    ours, theirs = [
      jax.jit(jax.value_and_grad(functools.partial(_loss, loop, step), (0, 1)))
      .lower(*args)
      .compile()
      for loop in LOOPS.values()
    ]
    close = functools.partial(np.testing.assert_allclose, rtol=1e-2, atol=1e-3)
    jax.tree.map(close, ours(*args), theirs(*args))
    ratio = statistics.median(
      _seconds(functools.partial(ours, *args))
      / _seconds(functools.partial(theirs, *args))
      for _ in range(TURNS)
    )
    ours_bytes, their_bytes = [
      f.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
      for f in (ours, theirs)
    ]
    print(
      f"{name:20} {steps:6} steps: time {ratio:.2f}, "
      f"memory {ours_bytes / their_bytes:.2f}"
    )


if __name__ == "__main__":
  main()
