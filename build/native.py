"""Compiles jaxmpi's C++ library, unless the same sources were compiled before.

It needs no MPI header or library: jaxmpi/native/mpi/api.h says why.
"""

import importlib.util
import os
import pathlib
import platform
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import sdist
from project import (
  CACHE,
  EXTENSION,
  Arg,
  BuildError,
  digest,
  digest_folder,
  locked,
  output,
  read_text,
  say,
  scratch,
)

SOURCES = EXTENSION / "native"
# Zig's Clang links against an old glibc on any machine, and brings its own C++
# library, which it links in. So the wheel does not depend on where it was made.
_COMPILER = "ziglang==0.17.1"
_GLIBC = "2.17"
_FLAGS = "-std=c++20", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"


class Sanitizer(NamedTuple):
  flags: tuple[str, ...]
  runtime: str
  options: dict[str, str]


SANITIZERS = {
  "address": Sanitizer(
    ("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    "libasan.so",
    {
      "ASAN_OPTIONS": "detect_leaks=0",  # Python and MPI never free everything.
      "UBSAN_OPTIONS": "print_stacktrace=1",
    },
  ),
  "thread": Sanitizer(
    ("-fsanitize=thread",),
    "libtsan.so",
    {
      # It cannot see how XLA and MPI synchronize: they are not instrumented.
      "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
      "UCX_MEM_EVENTS": "no",  # Its hooks on mmap crash beside the sanitizer's.
    },
  ),
}


def sources_digest() -> str:
  """Changes with all that goes into the library."""
  recipe = read_text(pathlib.Path(__file__))
  return digest(digest_folder(SOURCES), sdist.read_pin().text(), recipe)


def files(*suffixes: str) -> list[pathlib.Path]:
  return sorted(path for path in SOURCES.rglob("*") if path.suffix in suffixes)


def flags() -> list[Arg]:
  """For any compiler. jaxlib has the headers of XLA's foreign interface."""
  spec = importlib.util.find_spec("jaxlib")
  if spec is None or spec.origin is None:
    raise BuildError("The C++ needs jaxlib's headers: install jaxlib.")
  headers = pathlib.Path(spec.origin).with_name("include")
  return [*_FLAGS, "-I", SOURCES, "-isystem", headers]


def _path(kind: str) -> pathlib.Path:
  name = f"{kind}-{platform.machine()}-{sources_digest()}"
  return CACHE / "native" / name / "libjaxmpi.so"


def _cached(kind: str, compiler: Sequence[Arg]) -> pathlib.Path:
  path = _path(kind)
  with locked(CACHE / "native.lock"):
    if not path.exists():
      say(f"Compiling jaxmpi's {kind} library")
      with scratch() as folder:
        built = _compile(compiler, folder / path.name)
        for old in path.parent.parent.glob(f"{kind}-*/{path.name}"):
          old.unlink()
          old.parent.rmdir()
        path.parent.mkdir(parents=True)
        built.rename(path)
  return path


def _compile(compiler: Sequence[Arg], library: pathlib.Path) -> pathlib.Path:
  zig_cache = str(CACHE / "zig")
  env = os.environ | {
    "ZIG_GLOBAL_CACHE_DIR": zig_cache,
    "ZIG_LOCAL_CACHE_DIR": zig_cache,
  }

  def run(*args: Arg) -> None:
    output(*compiler, *args, env=env, failure="jaxmpi's C++ did not compile.")

  def compile_one(source: pathlib.Path) -> pathlib.Path:
    target = library.with_name(f"{source.parent.name}-{source.stem}.o")
    run(*flags(), "-c", source, "-o", target)
    return target

  with ThreadPoolExecutor(os.cpu_count()) as pool:
    run("-shared", *pool.map(compile_one, files(".cc")), "-o", library)
  return library


def requirements() -> list[str]:
  """The packages that `portable` needs, which are none if it has run."""
  if _path("portable").exists():
    return []
  return [_COMPILER, f"jaxlib=={sdist.read_pin().version}"]


def portable() -> pathlib.Path:
  """The library that goes in the wheel."""
  compiler = [sys.executable, "-m", "ziglang", "c++", "-O3", "-g0", "-DNDEBUG"]
  if sys.platform == "linux":
    compiler += ["-target", f"{platform.machine()}-linux-gnu.{_GLIBC}"]
  return _cached("portable", compiler)


def sanitized(kind: str) -> pathlib.Path:
  """The library under one of `SANITIZERS`, which Zig does not have."""
  return _cached(kind, ["g++", "-O1", "-g1", *SANITIZERS[kind].flags])


def sanitizer_environment(kind: str) -> dict[str, str]:
  """What a Python needs to load that library."""
  # A sanitizer looks for the C++ library as it starts.
  runtimes = [
    output("g++", f"-print-file-name={name}").strip()
    for name in (SANITIZERS[kind].runtime, "libstdc++.so")
  ]
  return {"LD_PRELOAD": ":".join(runtimes)} | SANITIZERS[kind].options
