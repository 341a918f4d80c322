"""Checks that each patch's test fails on stock JAX and passes on the fork."""

import collections
import pathlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import outcomes
import sdist
import series
from project import CACHE, ROOT, BuildError, digest, locked, say, show

_LOGS = CACHE / "check-patches"


def _run(tests: set[str], fork: pathlib.Path | None) -> dict[str, list[str]]:
  """Maps each `file::Class::test` to its outcomes on stock and on the fork."""
  by_file = collections.defaultdict(list)
  for test in sorted(tests):
    file, _, name = test.partition("::")
    by_file[file].append(name)

  def run_side(side: str) -> dict[str, str]:
    tree = sdist.stock(sdist.read_pin()) if side == "stock" else fork
    result: dict[str, str] = {}
    for file, names in by_file.items():
      path = ROOT / file
      log = _LOGS / f"{path.stem}-{digest(file)[:4]}-{side}.jsonl"
      found = outcomes.run(path, tree, log, names) if path.is_file() else {}
      otherwise = found.get(outcomes.WHOLE_FILE, "was not found")
      result |= {f"{file}::{n}": found.get(n, otherwise) for n in names}
    return result

  with locked(_LOGS.with_suffix(".lock")), ThreadPoolExecutor() as pool:
    shutil.rmtree(_LOGS, ignore_errors=True)
    sides = list(pool.map(run_side, ("stock", "fork")))
  return {test: [side[test] for side in sides] for test in tests}


def check(tree: pathlib.Path | None = None) -> None:
  """Checks the fork in `tree`, or else the installed one."""
  patches = series.read()
  say("Running each patch's test on stock JAX and on the fork")
  tests = {test for patch in patches for test in patch.fields("Test")}
  results = _run(tests, tree)
  problems = []
  for patch in patches:
    faults = [f"its header has no `{k}:` line" for k in patch.missing_fields()]
    for test in patch.fields("Test"):
      stock, fork = results[test]
      print(f"stock: {stock:8} fork: {fork:8} {patch.name}")
      if stock == "passed":
        faults.append(
          f"{test} passes on stock JAX: drop the patch, or sharpen the test"
        )
      elif stock not in outcomes.FAILURES:
        faults.append(f"{test} must fail on stock JAX (outcome: {stock})")
      if fork != "passed":
        faults.append(f"{test} must pass on the fork (outcome: {fork})")
    problems += [f"{patch.name}: {fault}" for fault in faults]
  if problems:
    raise BuildError(
      "\n  ".join(["Not every patch earns its place.", *problems])
      + f"\npytest's output is in {show(_LOGS)}/."
    )
  say(f"All {len(patches)} patches earn their place")
