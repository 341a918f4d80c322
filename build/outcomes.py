"""Runs a test file or folder on one JAX, and gives each test's outcome."""

import json
import os
import pathlib
import subprocess
import sys

from project import ROOT, locked

# A file that does not load has one outcome, under the empty name.
WHOLE_FILE = ""
NOT_LOADED = "did not load"
# A test that ends its process, or outlasts the limit.
CRASHED = "crashed"
FAILURES = ("failed", CRASHED)

_LIMIT_SECONDS = 600
_PYTEST_RAN = (0, 1, 5)  # All passed; some failed; there were none.


def _entries(log: pathlib.Path) -> list[tuple[str, str, dict[str, int]]]:
  return [json.loads(line) for line in log.read_text().splitlines()]


def _read(log: pathlib.Path) -> dict[str, str]:
  return {name: outcome for name, outcome, _ in _entries(log)}


def counts(log: pathlib.Path, what: str) -> dict[str, int]:
  """Each test's count, in the run of a folder.

  `what` is "traces", of the functions given to jit, control flow, checkpoint
  and linearize, or "jaxprs", which adds custom functions, their rules and JAX's
  own passes.
  """
  return {name: found.get(what, 0) for name, _, found in _entries(log)}


def _append(log: pathlib.Path, name: str, outcome: str) -> None:
  with log.open("a") as file:
    print(json.dumps([name, outcome, {}]), file=file)


def run(
  file: pathlib.Path,
  tree: pathlib.Path | None,
  log: pathlib.Path,
  only: list[str] | None = None,
  cases: int | None = None,
) -> dict[str, str]:
  """Maps `Class::test` to passed, skipped, failed or crashed.

  Args:
    file: the test file, or a folder. Then each name begins with its file.
    tree: the folder that holds `jax/`, or None for the installed JAX.
    log: keeps the outcomes. Tests that it already has are not run again.
      pytest's own output goes beside it, with the suffix `.txt`.
    only: the tests to run, or None for all.
    cases: how many cases of each parametrized test to run, or None for all.
  """
  env = {**os.environ, "PYTHONPATH": str(tree or ""), "PYTEST_ADDOPTS": ""}
  with locked(log), log.with_suffix(".txt").open("a") as report:
    while (found := _read(log)).get(WHOLE_FILE) != "finished":
      done = [name for name, outcome in found.items() if outcome != "started"]
      job = {
        "file": str(file),
        "tree": tree and str(tree),
        "log": str(log),
        "only": only,
        "cases": cases,
        "done": done,
        "limit": _LIMIT_SECONDS,
      }
      size = log.stat().st_size
      status = subprocess.run(
        [sys.executable, "-P", ROOT / "build" / "recorder.py"],
        input=json.dumps(job).encode(),
        stdout=report,
        stderr=subprocess.STDOUT,
        cwd=log.parent,
        env=env,
        check=False,
      ).returncode
      progressed = log.stat().st_size > size
      dead = [name for name, was in _read(log).items() if was == "started"]
      if progressed and dead:
        _append(log, dead[0], CRASHED)
      elif status in _PYTEST_RAN and (progressed or status != 1):
        _append(log, WHOLE_FILE, "finished")
      elif not progressed:
        return {WHOLE_FILE: NOT_LOADED}
  del found[WHOLE_FILE]
  return found
