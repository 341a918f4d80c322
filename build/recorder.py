"""Runs one test file under pytest, and logs each outcome as it happens.

`outcomes.py` starts this script, and starts it again after a crash. It reads
its job from standard input, and imports nothing from this folder, whose names
must not shadow what the tests import.
"""

import ast
import functools
import json
import pathlib
import sys
from typing import NoReturn

import jax
import pytest


class Recorder:
  def __init__(self, log: str, only: list[str] | None, done: list[str]) -> None:
    self._log = pathlib.Path(log)
    self._only = only
    self._done = set(done)
    self._outcome = "passed"

  def _record(self, nodeid: str, outcome: str) -> None:
    with self._log.open("a") as log:
      print(json.dumps([nodeid.partition("::")[2], outcome]), file=log)

  def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
    items[:] = [
      item
      for item in items
      if (name := item.nodeid.partition("::")[2]) not in self._done
      and (self._only is None or name in self._only)
    ]

  def pytest_runtest_logstart(self, nodeid: str) -> None:
    self._outcome = "passed"
    self._record(nodeid, "started")

  def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
    # Set-up, subtests and tear-down each report, and a failure of any counts.
    if not report.passed and self._outcome != "failed":
      self._outcome = report.outcome

  def pytest_runtest_logfinish(self, nodeid: str) -> None:
    self._record(nodeid, self._outcome)


def _missing(what: str, *args: object, **kwargs: object) -> NoReturn:
  raise ImportError(f"This JAX has no {what}")


def _stand_in_for_missing_names(file: str) -> None:
  """Lets a test file of a nearby JAX version load.

  It may import a private name that this version lacks. Then only the tests
  that use the name should fail.
  """
  for node in ast.parse(pathlib.Path(file).read_bytes()).body:
    if not isinstance(node, ast.ImportFrom):
      continue
    path = node.module or ""
    module = sys.modules.get(path) if path.startswith("jax._src.") else None
    # A name that a package lacks may be a module that is not imported yet.
    if module and not hasattr(module, "__path__"):
      for name in {alias.name for alias in node.names} - set(dir(module)):
        setattr(module, name, functools.partial(_missing, f"{path}.{name}"))


def main() -> int:
  job = json.load(sys.stdin)
  # Importing JAX first also stops a checkout's own jax/ from shadowing it.
  if job["tree"] and not pathlib.Path(jax.__file__).is_relative_to(job["tree"]):
    sys.exit(f"Expected the JAX in {job['tree']}, and found {jax.__file__}")
  _stand_in_for_missing_names(job["file"])
  return pytest.main(
    [
      *(job["file"], "-q", "--tb=short", "-p", "no:cacheprovider"),
      *("-o", f"faulthandler_timeout={job['limit']}"),
      *("-o", "faulthandler_exit_on_timeout=true"),
    ],
    plugins=[Recorder(job["log"], job["only"], job["done"])],
  )


if __name__ == "__main__":
  sys.exit(main())
