"""Shows what it costs to check the captures of a thousand small conds.

    python benchmarks/closures.py STOCK_PYTHON FORK_PYTHON

The two interpreters trace each program at the same time on one core, so that
both meet the same load (Linux only). A row gives the median CPU time of each,
and the median and quartiles of their ratio. The run fails if a median ratio is
above the limit. The last row has no limit: its branch captures a list of a
thousand numbers, to show how the cost grows with the captured state.
"""

import argparse
import collections
import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

LIMIT = 1.05
CONDS = 1000
PROGRAMS = ("same functions", "new lambdas", "bound methods", "long list")


def _programs() -> dict[str, Callable[[Any, int], Any]]:
  """Returns the step of each program, which takes a value and its index."""
  from jax import lax

  gain = 2.0
  weights = [1 + i / CONDS for i in range(CONDS)]

  def up(x: Any) -> Any:
    return x * gain

  def down(x: Any) -> Any:
    return x - gain

  class Model:
    def __init__(self) -> None:
      self.gain = gain

    def up(self, x: Any) -> Any:
      return x * self.gain

    def down(self, x: Any) -> Any:
      return x - self.gain

  model = Model()
  steps: list[Callable[[Any, int], Any]] = [
    lambda x, _: lax.cond(x > 0, up, down, x),
    lambda x, i: lax.cond(x > 0, lambda y: y * gain, lambda y: y - i, x),
    lambda x, _: lax.cond(x > 0, model.up, model.down, x),
    lambda x, i: lax.cond(x > 0, lambda y: y * weights[i], lambda y: -y, x),
  ]
  return dict(zip(PROGRAMS, steps))


def _serve() -> None:
  """Traces the program named on each line of input, and prints the seconds."""
  import jax

  programs = _programs()
  for line in sys.stdin:
    step = programs[line.strip()]

    def chain(x: Any) -> Any:
      for i in range(CONDS):
        x = step(x, i)
      return x

    gc.collect()
    start = time.thread_time()
    jax.make_jaxpr(chain)(1.0)
    print(time.thread_time() - start, flush=True)


def _start(python: str, seed: int) -> subprocess.Popen[str]:
  here = os.path.dirname(os.path.abspath(__file__))
  env = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": str(seed)}
  command = [
    os.path.abspath(python),
    "-c",
    "import closures; closures._serve()",
  ]
  pipe = subprocess.PIPE
  return subprocess.Popen(
    command, cwd=here, env=env, stdin=pipe, stdout=pipe, text=True
  )


def _seconds(workers: list[subprocess.Popen[str]], program: str) -> list[float]:
  for worker in workers:
    print(program, file=worker.stdin, flush=True)
  seconds = []
  for worker in workers:
    assert worker.stdout
    if not (answer := worker.stdout.readline()):
      sys.exit(f"{worker.args!r} stopped with status {worker.wait()}")
    seconds.append(float(answer))
  return seconds


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("stock", help="path of a Python that has stock JAX")
  parser.add_argument("fork", help="path of a Python that has the fork")
  parser.add_argument("--rounds", type=int, default=3, help="process pairs")
  args = parser.parse_args()
  if args.rounds < 1:
    parser.error("--rounds must be at least 1")
  for python in args.stock, args.fork:
    if not os.path.isfile(python):
      parser.error(f"no interpreter at {python}")

  os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
  turns: dict[str, list[list[float]]] = collections.defaultdict(list)
  for seed in range(args.rounds):
    with _start(args.stock, seed) as stock, _start(args.fork, seed) as fork:
      for program in PROGRAMS:
        _warm_up, *rest = (_seconds([stock, fork], program) for _ in range(3))
        turns[program] += rest

  print(f"{'program':16} {'stock ms':>8} {'fork ms':>8}  ratio (quartiles)")
  too_slow = []
  for program, pairs in turns.items():
    before, after = (1000 * statistics.median(ts) for ts in zip(*pairs))
    low, ratio, high = statistics.quantiles(b / a for a, b in pairs)
    print(
      f"{program:16} {before:8.0f} {after:8.0f}  "
      f"{ratio:.3f} ({low:.3f} to {high:.3f})"
    )
    if ratio > LIMIT and program != PROGRAMS[-1]:
      too_slow.append(program)
  if too_slow:
    sys.exit(f"Above {LIMIT} of stock's time: {', '.join(too_slow)}")


if __name__ == "__main__":
  main()
