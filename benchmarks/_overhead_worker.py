"""Times three ordinary programs on whichever JAX it imports, for overhead.py.

The arrays are tiny, so that the time is JAX's own and not arithmetic. Each line
of input is answered by one measurement, so that two workers can take turns.
"""

import gc
import json
import sys
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, HEADS, LENGTH = 8, 2, 4
CALLS, REPEATS = 200, 4

Weights = list[jax.Array]
Measurement = tuple[str, float | str]
Program = Callable[[Weights, jax.Array], jax.Array]


def mlp(weights: Weights, x: jax.Array) -> jax.Array:
  for w in weights:
    x = jax.nn.relu(x @ w + w[0])
  return jnp.mean(x**2)


def transformer(weights: Weights, x: jax.Array) -> jax.Array:
  *projections, out, up, down = weights
  normed = jax.nn.standardize(x)
  q, k, v = ((normed @ w).reshape(LENGTH, HEADS, -1) for w in projections)
  attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
  x = x + attended.reshape(x.shape) @ out
  x = x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
  return -jnp.mean(jax.nn.log_softmax(x)[:, 0])


def scan(weights: Weights, x: jax.Array) -> jax.Array:
  def step(h: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = jax.nn.sigmoid(h @ weights[0])
    h = gate * h + (1 - gate) * jnp.tanh(h @ weights[1] + jnp.sin(t))
    return h, jnp.sum(h)

  return jnp.mean(jax.lax.scan(step, x[0], jnp.arange(1000.0))[1])


def _seconds(
  action: Callable[[], object], clock: Callable[[], float] = time.thread_time
) -> float:
  gc.collect()
  start = clock()
  action()
  return clock() - start


def _stages(f: Program, *args: object) -> Iterator[Measurement]:
  """Times each stage from cold caches. Only compiling uses other threads."""
  jax.clear_caches()
  yield "trace", _seconds(lambda: jax.jit(f).trace(*args))
  jax.clear_caches()
  step = jax.jit(jax.grad(f))
  yield "grad", _seconds(lambda: step.trace(*args))
  yield "lower", _seconds(lambda: step.lower(*args))
  yield "compile", _seconds(step.lower(*args).compile, time.process_time)

  def dispatch() -> None:
    for _ in range(CALLS):
      step(*args)[0].block_until_ready()

  step(*args)
  for _ in range(3):
    yield "dispatch", _seconds(dispatch) / CALLS


def _measurements() -> Iterator[Measurement]:
  rng = np.random.default_rng(0)
  weights = [jnp.asarray(w) for w in rng.normal(size=(6, WIDTH, WIDTH)) / WIDTH]
  x = jnp.asarray(rng.normal(size=(LENGTH, WIDTH)))
  for f in (mlp, transformer, scan):
    forms = (f, jax.grad(f), jax.jacfwd(f, 1))
    yield (
      f.__name__,
      "".join(jax.jit(g).lower(weights, x).as_text() for g in forms),
    )
    gc.freeze()  # Or collecting what the imports left would take most time.
    for _ in range(REPEATS):
      for stage, seconds in _stages(f, weights, x):
        yield f"{f.__name__} {stage}", seconds


def main() -> None:
  for _, measurement in zip(sys.stdin, _measurements()):
    print(json.dumps(measurement), flush=True)


if __name__ == "__main__":
  main()
