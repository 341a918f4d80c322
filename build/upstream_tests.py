"""Runs JAX's own tests on stock JAX and on the fork, and compares outcomes."""

import collections
import fnmatch
import glob
import importlib.metadata
import os
import pathlib
import sys
from collections.abc import Sequence

import outcomes
import sdist
from project import (
  CACHE,
  ROOT,
  BuildError,
  digest,
  output,
  read_lines,
  say,
  scratch,
  show,
)

DEFAULT_FILES = (
  *("api", "core", "custom_api", "batching", "lax_control_flow"),
  *("jaxpr_effects", "debugging_primitives", "python_callback", "tree_util"),
  *("custom_linear_solve", "custom_root", "mutable_array", "checkify", "ode"),
  *("pjit", "shard_map", "state", "export", "ffi", "lax_scipy_sparse"),
  *("lax_autodiff", "memories", "pallas/pallas", "pallas/pallas_vmap"),
)
EXPECTED = ROOT / "tests" / "upstream_differences.txt"
# What becomes of a test that passes on stock JAX, or what it has more of.
KINDS = ("failed", "crashed", "skipped", "absent", "traces", "jaxprs")
_REPOSITORY = "https://github.com/jax-ml/jax"
_LOGS = CACHE / "test-upstream"
# Packages whose presence or version changes what stock JAX's tests do.
_RELEVANT = {
  *("jaxlib", "numpy", "scipy", "ml_dtypes", "pytest", "absl-py"),
  *("hypothesis", "cloudpickle", "flatbuffers", "rich"),
  *("diffrax", "equinox", "flax", "lineax", "optax", "optimistix"),
}


def _fetch_tests(version: str) -> pathlib.Path:
  tag = f"jax-v{version}"
  checkout = CACHE / tag
  if not checkout.exists():
    say(f"Fetching the tests of {tag}")
    with scratch() as folder:
      output(
        *("git", "clone", "--depth=1", f"--branch={tag}"),
        *(_REPOSITORY, folder / tag),
        env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
        failure=f"Cannot fetch the tag {tag} from {_REPOSITORY}, and the sdist "
        "has no tests. Get a checkout of JAX of this or a nearby version, and "
        "run `make test-upstream JAX_TESTS=/path/to/jax/tests`.",
      )
      (folder / tag).rename(checkout)
  return checkout


def select(path: str, names: Sequence[str]) -> list[pathlib.Path]:
  """Finds the test files in a checkout or its tests/, or takes a single one."""
  if not path:
    path = str(_fetch_tests(sdist.read_pin().version))
  folder = pathlib.Path(path).expanduser().resolve()
  if folder.is_file():
    return [folder]
  if not folder.is_dir():
    raise BuildError(
      f"JAX_TESTS={path} does not exist. Name a checkout of JAX, its tests/ "
      "folder, or one test file."
    )
  if (folder / "tests").is_dir():
    folder /= "tests"
  files = [
    folder / f"{name.removesuffix('.py').removesuffix('_test')}_test.py"
    for name in names or DEFAULT_FILES
  ]
  if missing := [file.name for file in files if not file.is_file()]:
    raise BuildError(
      f"{show(folder)} has no {', '.join(missing)}. Check JAX_TESTS, or choose "
      'the files, as in FILES="api core".'
    )
  return files


def _expected() -> list[tuple[str, str, str]]:
  """The kind, the pattern and the reason of each expected difference."""
  entries = []
  for line in read_lines(EXPECTED):
    words = line.split(maxsplit=2)
    if len(words) < 3 or words[0] not in KINDS:
      raise BuildError(
        f'{show(EXPECTED)} has the line "{line}". It needs a kind of '
        f"difference ({', '.join(KINDS)}), then a test, then the reason."
      )
    entries.append((words[0], words[1], words[2]))
  return entries


def reason_for(test: str, kind: str) -> str | None:
  """Why this kind of difference is expected in this test, if it is."""
  for listed_kind, pattern, reason in _expected():
    # Brackets are part of a test's name, so only `*` is special.
    if listed_kind == kind and fnmatch.fnmatchcase(
      test, "*".join(map(glob.escape, pattern.split("*")))
    ):
      return reason
  return None


def setting_key(*parts: str | bytes) -> str:
  """Changes with `parts`, and with all else that decides stock's outcomes."""
  packages = {
    f"{package.name}=={package.version}"
    for package in importlib.metadata.distributions()
    if package.name in _RELEVANT
  }
  flags = {
    f"{name}={value}"
    for name, value in os.environ.items()
    if name.startswith(("JAX_", "XLA_")) and name != "JAX_TESTS"
  }
  pin = sdist.read_pin().text()
  return digest(pin, sys.version, *parts, *sorted(packages | flags))


def on_stock(file: pathlib.Path) -> dict[str, str]:
  """Runs a file on stock JAX, unless it has run in the same setting."""
  log = _LOGS / f"{file.stem}-stock-{setting_key(file.read_bytes())}.jsonl"
  return outcomes.run(file, sdist.stock(sdist.read_pin()), log)


def _on_fork(file: pathlib.Path, tree: pathlib.Path | None) -> dict[str, str]:
  with scratch() as folder:
    found = outcomes.run(file, tree, folder / "log.jsonl")
    _LOGS.mkdir(exist_ok=True)
    (folder / "log.txt").rename(_LOGS / f"{file.stem}-fork.txt")
  return found


def differences(
  path: pathlib.Path, stock: dict[str, str], fork: dict[str, str]
) -> list[str]:
  """Prints each difference, and returns those that are not expected."""
  for side, found in (("stock", stock), ("fork", fork)):
    counts = sorted(collections.Counter(found.values()).items())
    print(f"  {side}:", ", ".join(f"{n} {what}" for what, n in counts))
  if outcomes.WHOLE_FILE in stock | fork:
    return [f"{path.name} did not load, so nothing was compared"]
  problems = []
  for name in sorted(stock | fork):
    before, after = stock.get(name, "absent"), fork.get(name, "absent")
    if before == after:
      continue
    test = name if path.is_dir() else f"{path.name}::{name}"
    reason = reason_for(test, after)
    note = f" (expected: {reason})" if reason else ""
    print(f"  {before} -> {after}: {test}{note}")
    if before == "passed" and not reason:
      problems.append(f"{test} passes on stock JAX only")
  return problems


def conclude(problems: Sequence[str], logs: pathlib.Path) -> None:
  if problems:
    raise BuildError(
      "\n  ".join(["The fork is not shown to be safe.", *problems])
      + f"\npytest's output is in {show(logs)}/. If a test asserts the very "
      f"fault that a patch fixes, list it in {show(EXPECTED)}."
    )
  say("The fork loses no test that is not listed as expected")


def check_list() -> None:
  """Reads the list early, so that a mistake in it does not cost a run."""
  _expected()


def compare(files: Sequence[pathlib.Path], tree: pathlib.Path | None) -> None:
  """Lists each difference, and fails if the fork loses a test unexpectedly."""
  check_list()
  problems = []
  for file in files:
    say(f"Running {file.name} on stock JAX and on the fork")
    problems += differences(file, on_stock(file), _on_fork(file, tree))
  conclude(problems, _LOGS)
