"""Times `Ghosts.gather` beside mpi4py, and the making of plans.

usage: mpiexec -n 2 -bind-to core python benchmarks/ghosts.py
"""

import functools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from _timing import COMM, per_call, seconds

import jaxmpi

PEER = 1 - COMM.rank
RANDOM = np.random.default_rng(0)  # The same on both ranks.


def show(text: str) -> None:
  if COMM.rank == 0:
    print(text, flush=True)


def by_jaxmpi(
  plan: jaxmpi.Ghosts, x: np.ndarray, calls: int
) -> Callable[[], object]:
  @jax.jit
  def loop(x: jax.Array) -> jax.Array:
    def step(
      _: int, state: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
      x, ghosts = state
      x = x.at[0].set(ghosts[0])  # So that XLA packs again in each step.
      return x, plan.gather(x)

    return jax.lax.fori_loop(0, calls - 1, step, (x, plan.gather(x)))[1]

  return functools.partial(loop, jnp.asarray(x))


def by_mpi4py(
  rows: np.ndarray, x: np.ndarray, calls: int
) -> Callable[[], object]:
  packed, ghosts = x[rows], x[rows]

  def loop() -> np.ndarray:
    for _ in range(calls):
      np.take(x, rows, 0, packed, "clip")
      COMM.Sendrecv(packed, PEER, 0, ghosts, PEER, 0)
    return ghosts

  return loop


def gathers() -> None:
  for needed, shape in (100, ()), (10_000, ()), (10_000, (5,)), (300_000, ()):
    owned = 10 * needed
    rows = np.sort(RANDOM.choice(owned, needed, replace=False))
    plan = jaxmpi.Ghosts(
      COMM.rank * owned + np.arange(owned), PEER * owned + rows
    )
    x = RANDOM.random((owned, *shape), np.float32) + COMM.rank
    makers = {
      "jaxmpi": functools.partial(by_jaxmpi, plan, x),
      "mpi4py": functools.partial(by_mpi4py, rows, x),
    }
    got, expected = (make(1)() for make in makers.values())
    np.testing.assert_array_equal(got, expected)
    ours, theirs = per_call(dict(makers), 9).values()
    show(
      f"Ghosts.gather of {needed} rows of shape {shape}: "
      f"{statistics.median(np.divide(ours, theirs)):.2f} of mpi4py's "
      f"{1e6 * statistics.median(theirs):.1f} us"
    )


def plans() -> None:
  def time_for(count: int) -> float:
    owned = RANDOM.permutation(2 * count)[COMM.rank :: 2]
    needed = RANDOM.integers(2 * count, size=count // 10)
    return min(seconds(lambda: jaxmpi.Ghosts(owned, needed)) for _ in range(2))

  small, large = time_for(10**6), time_for(10**7)
  show(
    f"A plan for a million ids a rank: {small:.2f} s. For ten million: "
    f"{large / small:.1f} times as long"
  )


if __name__ == "__main__":
  gathers()
  plans()
