"""The jobs that the Makefile names. It passes its variables as arguments."""

import os
import pathlib
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable

import bump
import downstream_tests
import environments
import patch_tests
import sdist
import series
import tree
import upstream_tests
import wheels
from project import (
  CACHE,
  DIST,
  LOCK,
  ROOT,
  Arg,
  BuildError,
  locked,
  reporting,
  say,
  scratch,
  show,
)

_DEMO_LIMIT_SECONDS = 600


def _run(*command: Arg) -> None:
  if status := subprocess.run(command, cwd=ROOT, check=False).returncode:
    sys.exit(status)


def _python(mpi: str, *, tools: bool) -> pathlib.Path:
  if mpi not in ("mpich", "openmpi"):
    raise BuildError(f'MPI="{mpi}" is not known. Use mpich or openmpi.')
  return environments.with_extension(mpi, tools=tools)


def _words(text: str) -> list[str]:
  try:
    return shlex.split(text)
  except ValueError as error:
    raise BuildError(f"Cannot split {text} into words: {error}.") from None


def wheel() -> None:
  with locked(LOCK):
    for path in wheels.both():
      print(show(path))


def demo(mpi: str) -> None:
  python = _python(mpi, tools=False)
  os.environ |= {
    "MPIEXEC_TIMEOUT": str(_DEMO_LIMIT_SECONDS),
    # Open MPI otherwise refuses a container's root user, and a single core.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
  }
  _run(python.with_name("mpiexec"), "-n", "2", python, "examples/demo.py")


def test(mpi: str, selection: str) -> None:
  words = _words(selection)
  python = _python(mpi, tools=True)
  # -P keeps the folders jaxmpi/ and build/ from shadowing installed packages.
  _run(python, "-P", "-m", "pytest", "-n", "auto", "--maxprocesses=8", *words)


def lint() -> None:
  python = _python(environments.DEFAULT_MPI, tools=True)
  _run(python, "-P", "-m", "ruff", "check")
  _run(python, "-P", "-m", "mypy")
  # The files that the patches add are ours too. They are checked as copies, so
  # that the rest of JAX is not. JAX's style allows `if x: return`.
  (installed,) = python.parent.parent.glob("lib/*/site-packages")
  added = [name for patch in series.read() for name in patch.new_files()]
  with scratch() as folder:
    copies = [shutil.copy(installed / name, folder) for name in added]
    options = ["--config=pyproject.toml", "--ignore=E701"]
    options.append("--config=lint.isort.known-first-party=['jax']")
    _run(python, "-P", "-m", "ruff", "check", *options, *copies)
    _run(python, "-P", "-m", "mypy", *copies)


def import_() -> None:
  with locked(LOCK):
    tree.import_series()
  say(f"Edit the commits in {show(tree.TREE)}, then run `make export`")


def check_patches() -> None:
  environments.with_fork()
  patch_tests.check()


def test_upstream(path: str, names: str) -> None:
  files = upstream_tests.select(path, _words(names))
  environments.with_fork()
  upstream_tests.compare(files, None)


def test_downstream(path: str, cases: str) -> None:
  job = downstream_tests.select(path), downstream_tests.read_cases(cases)
  environments.with_fork()
  downstream_tests.compare(*job, None)


def _bump(rebase: Callable[[], None]) -> None:
  with locked(LOCK):
    old = sdist.read_pin().version
    rebase()
  try:
    check_patches()
  finally:
    bump.list_mentions(old)


def bump_start(version: str) -> None:
  _bump(lambda: bump.start(version.strip()))


def bump_continue() -> None:
  _bump(bump.resume)


def benchmark_overhead() -> None:
  python = environments.with_fork()
  _run(python, "benchmarks/overhead.py", sdist.stock(sdist.read_pin()))


def bench() -> None:
  python = _python(environments.DEFAULT_MPI, tools=True)
  _run(python, "benchmarks/speed.py", sdist.stock(sdist.read_pin()))


@locked(LOCK)
def clean() -> None:
  for folder in (DIST, CACHE, *ROOT.glob(".venv-*"), ROOT / ".venv"):
    shutil.rmtree(folder, ignore_errors=True)


_JOBS: dict[str, Callable[..., None]] = {
  "demo": demo,
  "test": test,
  "wheel": wheel,
  "lint": lint,
  "import": import_,
  "export": locked(LOCK)(tree.export_series),
  "check-export": locked(LOCK)(tree.check_export),
  "check-patches": check_patches,
  "test-upstream": test_upstream,
  "test-downstream": test_downstream,
  "bench": bench,
  "benchmark-overhead": benchmark_overhead,
  "bump": bump_start,
  "bump-continue": bump_continue,
  "bump-abort": locked(LOCK)(bump.abort),
  "clean": clean,
}

if __name__ == "__main__":
  with reporting():
    _JOBS[sys.argv[1]](*sys.argv[2:])
