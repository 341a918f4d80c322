"""Shows what the fork costs a program that has no token and no effect.

Run it as `make benchmark-overhead`. Each round starts a fresh process on stock
JAX and one on the fork. They take turns, so that both meet the same load. A row
gives the geometric mean of the rounds' median ratios of CPU time, and its 99%
confidence interval as the noise. The run fails if a whole interval lies above
the limit, or if any StableHLO differs.
"""

import argparse
import collections
import compileall
import importlib.util
import json
import math
import os
import pathlib
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import scipy.stats

# For each name, what stock JAX and the fork gave in each pair of turns.
Round = dict[str, list[tuple[Any, Any]]]

LIMIT = 1.02
_WORKER = pathlib.Path(__file__).with_name("_overhead_worker.py")
_TIME_IMPORT = (
  "from time import thread_time as now; start = now(); import jax; "
  "print(now() - start)"
)


def _measurements(tree: pathlib.Path, seed: int) -> Iterator[tuple[str, Any]]:
  """Yields names with seconds, or with StableHLO. Works only when asked."""
  python = [sys.executable, "-P"]
  env = {
    **os.environ,
    "PYTHONPATH": str(tree),
    "PYTHONHASHSEED": str(seed),
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAX_PLATFORMS": "cpu",
  }
  for _ in range(3):
    seconds = subprocess.check_output([*python, "-c", _TIME_IMPORT], env=env)
    yield "import", float(seconds)
  pipe = subprocess.PIPE
  with subprocess.Popen(
    [*python, _WORKER], env=env, stdin=pipe, stdout=pipe, text=True
  ) as worker:
    assert worker.stdin and worker.stdout
    while True:
      print(file=worker.stdin, flush=True)
      if not (line := worker.stdout.readline()):
        break
      yield json.loads(line)
  if worker.returncode:
    sys.exit(f"The benchmark's programs failed on {tree}")


def _round(stock: pathlib.Path, fork: pathlib.Path, index: int) -> Round:
  order = -1 if index % 2 else 1
  sides = [_measurements(tree, index) for tree in (stock, fork)[::order]]
  pairs = collections.defaultdict(list)
  for turns in zip(*sides, strict=True):
    (name, before), (_, after) = turns[::order]
    pairs[name].append((before, after))
  return pairs


def _report_time(name: str, rounds: list[Round]) -> bool:
  logs = [
    statistics.median(math.log(fork / stock) for stock, fork in pairs[name])
    for pairs in rounds
  ]
  ratio = math.exp(statistics.mean(logs))
  quantile = scipy.stats.t.ppf(0.995, len(logs) - 1)
  noise = math.exp(quantile * scipy.stats.sem(logs))
  slower = ratio / noise > LIMIT
  note = "SLOWER" if slower else "within the noise" if ratio > LIMIT else ""
  seconds = statistics.median(s for pairs in rounds for s, _ in pairs[name])
  print(f"{name:22}{1e3 * seconds:10.3f}{ratio:14.3f}{noise - 1:8.1%}  {note}")
  return not slower


def _report(rounds: list[Round]) -> bool:
  passed = True
  print(f"{'':22}{'stock, ms':>10}{'fork / stock':>14}{'noise':>8}")
  for name, ((stock, fork), *_) in rounds[0].items():
    if isinstance(stock, str):
      passed &= stock == fork
      print(f"{name} StableHLO: {'the same' if stock == fork else 'DIFFERS'}")
    else:
      passed &= _report_time(name, rounds)
  return passed


def _tree(text: str) -> pathlib.Path:
  path = pathlib.Path(text).resolve()
  if not (path / "jax" / "version.py").is_file():
    raise argparse.ArgumentTypeError(f"{text} does not hold a jax/ package")
  return path


def main() -> int:
  installed = importlib.util.find_spec("jax")
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("stock", type=_tree, help="holds stock JAX's jax/")
  parser.add_argument(
    "--fork",
    type=_tree,
    default=installed and str(pathlib.Path(str(installed.origin)).parents[1]),
    required=not installed,
    help="holds the fork's jax/ (default: the installed one)",
  )
  parser.add_argument("--rounds", type=int, default=10)
  args = parser.parse_args()
  if args.rounds < 3:
    parser.error("measuring the noise takes at least 3 rounds")

  for tree in (args.stock, args.fork):
    compileall.compile_dir(tree / "jax", quiet=1)
  rounds = []
  for index in range(args.rounds):
    print(f"Round {index + 1} of {args.rounds}", file=sys.stderr)
    rounds.append(_round(args.stock, args.fork, index))
  return 0 if _report(rounds) else 1


if __name__ == "__main__":
  sys.exit(main())
