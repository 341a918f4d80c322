"""Times functions in turns, on all ranks of a job."""

import time
from collections.abc import Callable

import jax
from mpi4py import MPI

COMM = MPI.COMM_WORLD


def seconds(run: Callable[[], object]) -> float:
  """The time that the slowest rank takes."""
  COMM.Barrier()
  start = time.perf_counter()
  jax.block_until_ready(run())
  elapsed = time.perf_counter() - start
  jax.effects_barrier()
  slowest: float = COMM.allreduce(elapsed, MPI.MAX)
  return slowest


def per_call(
  makers: dict[str, Callable[[int], Callable[[], object]]],
  turns: int,
  turn_seconds: float = 0.04,
) -> dict[str, list[float]]:
  """Seconds for each call in each turn. `maker(n)()` makes `n` calls."""
  runs = {}
  for name, make in makers.items():
    calls = 16  # Enough to hide the cost of starting a loop.
    while True:
      run = make(calls)
      seconds(run)  # Compiles.
      too_short = turn_seconds / min(seconds(run), seconds(run))
      if too_short < 2:
        break
      calls = int(calls * too_short)
    runs[name] = calls, run
  times: dict[str, list[float]] = {name: [] for name in runs}
  for _ in range(turns):
    for name, (calls, run) in runs.items():
      times[name].append(seconds(run) / calls)
  return times
