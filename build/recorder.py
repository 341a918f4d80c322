"""Runs a test file or folder under pytest, and logs each outcome as it happens.

`outcomes.py` starts this script, and starts it again after a crash. It reads
its job from standard input, and imports nothing from this folder, whose names
must not shadow what the tests import.
"""

import ast
import collections
import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import pathlib
import random
import sys
from typing import Any, NoReturn

import jax
import pytest


class Recorder:
  """Logs `[name, outcome, counts]` as each test starts and ends."""

  def __init__(self, job: dict[str, Any]) -> None:
    self._job = job
    self._whole_suite = pathlib.Path(job["file"]).is_dir()
    self._outcome = "passed"
    self._counts = collections.Counter[str]()
    self._module = ""
    if self._whole_suite:
      self._count_traces()

  def _count_traces(self) -> None:
    # JAX's public events miss inner jits, and the bodies of control flow.
    module = sys.modules["jax._src.interpreters.partial_eval"]
    begin = module.DynamicJaxprTrace.__init__

    def counted(trace: object, debug_info: object, **kwargs: object) -> None:
      # A pass over a jaxpr knows the paths of its results, or has dropped them.
      paths = getattr(debug_info, "result_paths", None)
      self._counts["traces"] += not isinstance(paths, tuple | None)
      self._counts["jaxprs"] += 1
      begin(trace, debug_info, **kwargs)

    module.DynamicJaxprTrace.__init__ = counted

  def _name(self, nodeid: str) -> str:
    return nodeid if self._whole_suite else nodeid.partition("::")[2]

  def _record(self, nodeid: str, outcome: str) -> None:
    with open(self._job["log"], "a") as log:
      print(json.dumps([self._name(nodeid), outcome, self._counts]), file=log)

  def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
    wanted = {self._name(item.nodeid) for item in items}
    if self._job["only"] is not None:
      wanted &= set(self._job["only"])
    if self._job["cases"]:
      wanted = _sample(wanted, self._job["cases"])
    wanted -= set(self._job["done"])
    items[:] = [item for item in items if self._name(item.nodeid) in wanted]

  def pytest_runtest_logstart(self, nodeid: str) -> None:
    module = nodeid.partition("::")[0]
    if self._module not in ("", module):
      jax.clear_caches()  # A whole suite's programs exhaust the memory maps.
    random.seed(nodeid)  # Optimistix's tests choose what to trace with it.
    self._module, self._outcome = module, "passed"
    self._counts.clear()
    self._record(nodeid, "started")

  def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
    # Set-up, subtests and tear-down each report, and a failure of any counts.
    if not report.passed and self._outcome != "failed":
      self._outcome = report.outcome

  def pytest_runtest_logfinish(self, nodeid: str) -> None:
    self._record(nodeid, self._outcome)


def _sample(names: set[str], cases: int) -> set[str]:
  """At most `cases` of each parametrized test, the same in every run."""
  by_function = collections.defaultdict(list)
  for name in sorted(names, key=lambda n: hashlib.sha256(n.encode()).digest()):
    by_function[name.partition("[")[0]].append(name)
  return {name for group in by_function.values() for name in group[:cases]}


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


def _stand_in_for_missing_flags(file: str) -> None:
  """The same for a flag that this version lacks. It has no effect."""
  if not (config := sys.modules.get("jax._src.config")):
    return
  for node in ast.walk(ast.parse(pathlib.Path(file).read_bytes())):
    match node:
      case ast.Attribute(ast.Name("config"), name) if not hasattr(config, name):
        flag = config.bool_state(f"jax_absent_{name}", False, "A stand-in.")
        setattr(config, name, flag)


class _LastFinder:
  """Supplies the modules of JAX that a test file wants and the release lacks.

  A helper of the tests comes from the checkout. Any other module is empty.
  """

  def __init__(self, file: str) -> None:
    self._folders = pathlib.Path(file).parents
    self._imported = {
      f"{node.module}.{alias.name}"
      for node in ast.walk(ast.parse(pathlib.Path(file).read_bytes()))
      if isinstance(node, ast.ImportFrom)
      for alias in node.names
    }

  def find_spec(
    self, name: str, path: object, target: object = None
  ) -> importlib.machinery.ModuleSpec | None:
    if name.startswith("jax.") and name.endswith("test_util"):
      for folder in self._folders:
        if (source := folder / f"{name.replace('.', '/')}.py").is_file():
          return importlib.util.spec_from_file_location(name, source)
    elif name.startswith("jax.") and name in self._imported:
      return importlib.machinery.ModuleSpec(name, None, is_package=True)
    return None


class _PytreeTypes:
  def __contains__(self, cls: type) -> bool:
    return bool(jax.tree_util.default_registry.is_node(cls))


def _let_flax_load() -> None:
  """Flax NNX imports a private name that only the fork has."""
  if tree_util := sys.modules.get("jax._src.tree_util"):
    vars(tree_util).setdefault("_registry", _PytreeTypes())


def main() -> int:
  job = json.load(sys.stdin)
  # Importing JAX first also stops a checkout's own jax/ from shadowing it.
  if job["tree"] and not pathlib.Path(jax.__file__).is_relative_to(job["tree"]):
    sys.exit(f"Expected the JAX in {job['tree']}, and found {jax.__file__}")
  options = []
  if pathlib.Path(job["file"]).is_file():
    sys.meta_path.append(_LastFinder(job["file"]))
    _stand_in_for_missing_names(job["file"])
    _stand_in_for_missing_flags(job["file"])
  else:
    _let_flax_load()
    # A library that is older than this JAX may make these warnings errors.
    options = ["-W", "ignore::DeprecationWarning"]
  return pytest.main(
    [
      *(job["file"], "-q", "--tb=short", "-p", "no:cacheprovider"),
      *options,
      *("-o", f"faulthandler_timeout={job['limit']}"),
      *("-o", "faulthandler_exit_on_timeout=true"),
    ],
    plugins=[Recorder(job)],
  )


if __name__ == "__main__":
  sys.exit(main())
