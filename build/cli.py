"""The jobs that the Makefile names. It passes its variables as arguments."""

import os
import pathlib
import shlex
import shutil
import sys
from collections.abc import Callable

import bump
import downstream_tests
import environments
import extension
import fork_wheel
import hosts
import lint
import manual
import native
import patch_tests
import sdist
import tree
import upstream_tests
from project import (
  CACHE,
  DIST,
  LOCK,
  ROOT,
  BuildError,
  locked,
  reporting,
  run,
  say,
  scratch,
  show,
)

_DEMO_LIMIT_SECONDS = 600
_HELD_RECEIVES = [
  f"tests/mpi/wildcards_test.py::WildcardsTest::test_{name}"
  for name in (
    "free_is_put_off_until_a_request_has_its_message",
    "later_receive_of_mpi4py_takes_the_later_message",
  )
]
# Each family of operations when staged, and messages and requests directly.
_SANITIZED_SAMPLE = [
  "tests/mpi/staging_test.py",
  "tests/mpi/messages_test.py::MessagesTest",
  "tests/mpi/nonblocking_test.py::NonblockingTest",
  "tests/mpi/grid_test.py::GridTest::test_pytree_is_a_call_for_each_dtype",
  "tests/mpi/grid_test.py::StagedGridTest",
  "tests/mpi/meshes_test.py::StagedMeshesTest",
  "tests/mpi/on_global_test.py::OnGlobalTest::test_fft_is_by_alltoall2",
  "tests/mpi/load_test.py::LoadTest",
  "tests/mpi/failures_test.py::ExitTest",
  *_HELD_RECEIVES,
]


def _python(mpi: str, *, tools: bool) -> pathlib.Path:
  if mpi not in environments.MPIS:
    choices = ", ".join(environments.MPIS)
    raise BuildError(f'MPI="{mpi}" is not known. Use one of {choices}.')
  return environments.with_extension(mpi, tools=tools)


def _words(text: str) -> list[str]:
  try:
    return shlex.split(text)
  except ValueError as error:
    raise BuildError(f"Cannot split {text} into words: {error}.") from None


def wheel() -> None:
  with locked(LOCK):
    built = fork_wheel.wheel(), extension.wheel()
    for other in set(DIST.glob("*.whl")) - set(built):
      other.unlink()
    for path in (*built, fork_wheel.write_constraints()):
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
  run(python.with_name("mpiexec"), "-n", "2", python, "examples/demo.py")


def test(mpi: str, selection: str) -> None:
  words = _words(selection)
  python = _python(mpi, tools=True)
  # -P keeps the folders jaxmpi/ and build/ from shadowing installed packages.
  run(python, "-P", "-m", "pytest", "-n", "auto", "--maxprocesses=8", *words)


def _test_under(kind: str, words: list[str]) -> None:
  """Runs tests on a copy of the installed jaxmpi that has another library."""
  python = _python(environments.DEFAULT_MPI, tools=True)
  (installed,) = python.parent.parent.glob("lib/*/site-packages/jaxmpi")
  with scratch() as folder:
    shutil.copy(
      native.sanitized(kind), shutil.copytree(installed, folder / "jaxmpi")
    )
    os.environ |= native.sanitizer_environment(kind)
    os.environ["PYTHONPATH"] = str(folder)
    run(python, "-P", "-m", "pytest", *words)


def test_sanitized(selection: str) -> None:
  _test_under("address", _words(selection) or _SANITIZED_SAMPLE)


def test_races(selection: str) -> None:
  sample = ["tests/mpi/threads_test.py", *_HELD_RECEIVES]
  _test_under("thread", _words(selection) or sample)


def test_hosts(delay: str, selection: str) -> None:
  job = hosts.read_delay(delay), _words(selection)
  hosts.require_rights()
  hosts.check(_python(environments.DEFAULT_MPI, tools=True), *job)


def docs() -> None:
  manual.build(_python(environments.DEFAULT_MPI, tools=True))


def format_() -> None:
  environments.with_fork()
  lint.format_all()


def lint_() -> None:
  _python(environments.DEFAULT_MPI, tools=True)
  lint.check()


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
  run(python, "benchmarks/overhead.py", sdist.stock(sdist.read_pin()))


def bench() -> None:
  python = _python(environments.DEFAULT_MPI, tools=True)
  run(python, "benchmarks/speed.py", sdist.stock(sdist.read_pin()))


@locked(LOCK)
def clean() -> None:
  for folder in (
    DIST,
    CACHE,
    manual.SITE,
    *ROOT.glob(".venv-*"),
    ROOT / ".venv",
  ):
    shutil.rmtree(folder, ignore_errors=True)


_JOBS: dict[str, Callable[..., None]] = {
  "demo": demo,
  "test": test,
  "wheel": wheel,
  "test-sanitized": test_sanitized,
  "test-races": test_races,
  "test-hosts": test_hosts,
  "docs": docs,
  "format": format_,
  "lint": lint_,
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
