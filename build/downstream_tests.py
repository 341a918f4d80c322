"""Runs a library's test suite on stock JAX and on the fork, and compares."""

import os
import pathlib
from concurrent.futures import ThreadPoolExecutor

import outcomes
import sdist
import upstream_tests
from project import CACHE, ROOT, BuildError, locked, say, show

_LOGS = CACHE / "test-downstream"
# Both sides must draw the same random numbers, and iterate over sets alike.
_SEEDS = {"EQX_GETKEY_SEED": "0", "PYTHONHASHSEED": "0"}


def select(path: str) -> pathlib.Path:
  """Finds the folder of tests in a checkout, or takes the folder itself."""
  if not path:
    return ROOT / "tests" / "downstream"
  folder = pathlib.Path(path).expanduser().resolve()
  if not folder.is_dir():
    raise BuildError(
      f"SUITE={path} is not a folder. Name a library's checkout, or its tests."
    )
  inner = (folder / name for name in ("tests", "test"))
  return next(filter(pathlib.Path.is_dir, inner), folder)


def read_cases(text: str) -> int | None:
  if not text.strip():
    return None
  if not text.strip().isdecimal() or int(text) == 0:
    raise BuildError(f"CASES={text} must be a whole number above 0, or unset.")
  return int(text)


def stock_log(suite: pathlib.Path, cases: int | None) -> pathlib.Path:
  """Where stock's outcomes are kept, for as long as they would be the same."""
  sources = (path.read_bytes() for path in sorted(suite.rglob("*.py")))
  key = upstream_tests.setting_key(str(suite), str(cases), *sources)
  return _LOGS / f"stock-{key}.jsonl"


def compare(
  suite: pathlib.Path, cases: int | None, tree: pathlib.Path | None
) -> None:
  """Fails if the fork loses a test, or traces more often in one."""
  upstream_tests.check_list()
  os.environ |= _SEEDS
  trees = sdist.stock(sdist.read_pin()), tree
  logs = stock_log(suite, cases), _LOGS / "fork.jsonl"

  def run(side: int) -> dict[str, str]:
    return outcomes.run(suite, trees[side], logs[side], cases=cases)

  say(f"Running {show(suite)} on stock JAX and on the fork")
  with locked(_LOGS.with_suffix(".lock")), ThreadPoolExecutor() as pool:
    for old in _LOGS.glob("fork.*"):
      old.unlink()
    stock, fork = pool.map(run, (0, 1))
    counts = {
      what: [outcomes.counts(log, what) for log in logs]
      for what in ("traces", "jaxprs")
    }
  problems = upstream_tests.differences(suite, stock, fork)
  both = [name for name in stock if stock[name] == fork.get(name) == "passed"]
  if not both:
    problems.append("No test passed on both sides, so nothing was compared")
  for what, (before, after) in counts.items():
    totals = [sum(side[name] for name in both) for side in (before, after)]
    print(f"  {what}: {totals[0]} on stock JAX, {totals[1]} on the fork")
    for name in (name for name in both if after[name] > before[name]):
      more = f"{name} has {after[name]} {what}, and {before[name]} on stock"
      if reason := upstream_tests.reason_for(name, what):
        print(f"  {more} (expected: {reason})")
      else:
        problems.append(more)
  upstream_tests.conclude(problems, _LOGS)
