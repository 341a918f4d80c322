"""Runs the formatters and the linters, on our Python and our C++."""

import os
import pathlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import layers
import native
import series
from project import Arg, output, run, say, scratch

_BIN = pathlib.Path(sys.executable).parent


def format_all() -> None:
  run(_BIN / "ruff", "check", "--select=I", "--fix")
  run(_BIN / "ruff", "format")
  run(_BIN / "clang-format", "-i", *native.files(".h", ".cc"))


def check() -> None:
  _check_python()
  _check_added_files()
  _check_native()


def _check_python() -> None:
  run(_BIN / "ruff", "format", "--diff")
  run(_BIN / "ruff", "check")
  run(_BIN / "mypy")
  # The installed jaxmpi, which has the sources' layout, is the one checked.
  run(_BIN / "lint-imports", "--no-cache", "--no-logo")


def _check_added_files() -> None:
  """The files that the patches add are ours too, but have JAX's style.

  They are checked as copies, so that the rest of JAX is not.
  """
  (installed,) = _BIN.parent.glob("lib/*/site-packages")
  added = [name for patch in series.read() for name in patch.new_files()]
  with scratch() as folder:
    copies = [shutil.copy(installed / name, folder) for name in added]
    options = ["--config=pyproject.toml", "--ignore=E701"]  # `if x: return`
    options.append("--config=lint.isort.known-first-party=['jax']")
    run(_BIN / "ruff", "check", *options, *copies)
    run(_BIN / "mypy", *copies)


def _check_native() -> None:
  layers.check()
  run(_BIN / "clang-format", "--dry-run", "-Werror", *native.files(".h", ".cc"))
  say("Running clang-tidy")

  def tidy(source: Arg) -> None:
    command = _BIN / "clang-tidy", "--quiet", source, "--", *native.flags()
    output(*command, failure="clang-tidy complains.")

  with ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(tidy, native.files(".cc")))
