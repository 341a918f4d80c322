"""Where things are, and the few helpers that every build step shares."""

import fcntl
import hashlib
import pathlib
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

ROOT = pathlib.Path(__file__).resolve().parent.parent
PATCHES = ROOT / "patches"
FORK = ROOT / "jax_fork"
TREE = FORK / "tree"
CACHE = FORK / "cache"
EXTENSION = ROOT / "jaxmpi"
DIST = ROOT / "dist"
LOCK = FORK / ".lock"

Arg = str | pathlib.Path


class BuildError(Exception):
  """A failure whose message gives the cause and the way out."""


def say(message: str) -> None:
  print(f"==> {message}", file=sys.stderr, flush=True)


def show(path: pathlib.Path) -> str:
  """Returns `path` as one would type it in the project's root."""
  inside = path.is_relative_to(ROOT)
  return shlex.quote(str(path.relative_to(ROOT) if inside else path))


def read_text(path: pathlib.Path) -> str:
  """Reads a hand-edited file, whatever its line ends and byte order mark."""
  try:
    return path.read_text(encoding="utf-8-sig")
  except (OSError, UnicodeError) as error:
    raise BuildError(f"Cannot read {show(path)}: {error}") from None


def read_lines(path: pathlib.Path) -> list[str]:
  """Reads a list, one entry a line, less blank lines and `#` comments."""
  lines = (line.strip() for line in read_text(path).splitlines())
  return [line for line in lines if line and not line.startswith("#")]


def digest(*parts: str | bytes) -> str:
  result = hashlib.sha256()
  for part in parts:
    data = part.encode() if isinstance(part, str) else part
    result.update(hashlib.sha256(data).digest())
  return result.hexdigest()[:16]


def digest_folder(folder: pathlib.Path) -> str:
  """Digests the names and contents of the sources under `folder`."""
  parts: list[str | bytes] = []
  for path in sorted(folder.rglob("*")):
    name = path.relative_to(folder)
    if path.is_file() and not any(
      part.startswith(".") or part == "__pycache__" for part in name.parts
    ):
      parts += [str(name), path.read_bytes()]
  return digest(*parts)


@contextmanager
def scratch() -> Iterator[pathlib.Path]:
  """Yields a temporary folder from which a rename into place is atomic."""
  CACHE.mkdir(exist_ok=True)
  with tempfile.TemporaryDirectory(dir=CACHE, prefix="tmp-") as folder:
    yield pathlib.Path(folder)


def output(
  *command: Arg,
  env: Mapping[str, str] | None = None,
  stdin: str = "",
  failure: str = "",
) -> str:
  """Runs a command silently. If it fails, the error carries what it said."""
  try:
    done = subprocess.run(
      command, env=env, input=stdin.encode(), capture_output=True, check=False
    )
  except FileNotFoundError:
    raise BuildError(f"The build needs {command[0]}: install it.") from None
  if done.returncode:
    said = (done.stdout + done.stderr).decode(errors="replace").rstrip()
    failure = failure or f"This failed: {shlex.join(map(str, command))}"
    raise BuildError(f"{failure}\n\n{said}")
  return done.stdout.decode(errors="replace")


def run(*command: Arg) -> None:
  """Runs a command in view. If it fails, this program ends with its status."""
  if status := subprocess.run(command, cwd=ROOT, check=False).returncode:
    sys.exit(status)


def pip(*args: Arg, python: Arg = sys.executable, failure: str = "") -> None:
  output(python, "-P", "-m", "pip", *args, failure=failure)


@contextmanager
def locked(path: pathlib.Path) -> Iterator[None]:
  """Keeps other builds of this checkout away from what `path` stands for."""
  path.parent.mkdir(parents=True, exist_ok=True)
  with path.open("a") as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    yield


@contextmanager
def reporting() -> Iterator[None]:
  """Ends the program with a BuildError's message, and no traceback."""
  try:
    yield
  except BuildError as error:
    sys.exit(f"error: {error}")
