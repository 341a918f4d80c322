"""Builds the two wheels, each only when its sources have changed."""

import os
import pathlib
import re
import shutil
import sys

import sdist
import series
import tree
from project import (
  CACHE,
  DIST,
  EXTENSION,
  ROOT,
  BuildError,
  digest,
  digest_folder,
  pip,
  read_text,
  say,
  scratch,
)


def fork_version() -> str:
  """Returns a version that changes with the patches, so pip reinstalls."""
  recipe = read_text(pathlib.Path(__file__)), read_text(ROOT / "NOTICE")
  # The letter stops pip from normalising a digest of digits as a number.
  label = f"h{digest(tree.sources_digest(), *recipe)[:8]}"
  return f"{sdist.read_pin().version}+fork.{label}"


def _stamp_version(source: pathlib.Path, version: str) -> None:
  path = source / "jax" / "version.py"
  text = read_text(path)
  for start, value in (
    (r"_release_version\b.*? = ", repr(version)),
    # JAX's parser would drop the number that the local version follows.
    (r"__version_info__ = ", "_version_as_tuple(_version)"),
  ):
    text, count = re.subn(rf"(?m)^({start}).*", rf"\g<1>{value}", text)
    if count != 1:
      raise BuildError(
        f"jax/version.py of this release has {count} lines that match "
        f"`{start}`, not one. Adapt _stamp_version in build/wheels.py."
      )
  path.write_text(text, encoding="utf-8")


def _stamp_notices(source: pathlib.Path, version: str) -> None:
  """Says that JAX is modified, as section 4 of its licence requires."""
  changed = tree.git("diff", "--name-only", "--diff-filter=M", "stock", "HEAD")
  mark = "# Modified from the JAX release: see NOTICE in this distribution.\n"
  for name in {*changed.splitlines(), "jax/version.py"}:
    if name.endswith((".py", ".pyi")):
      text = read_text(source / name)
      # In place of the header's blank line, so that no line number moves.
      marked = re.sub(r"\A((?:#.+\n)+)#\n", rf"\1{mark}", text)
      marked = mark + text if marked == text else marked
      (source / name).write_text(marked, encoding="utf-8")
  subjects = "".join(f"- {patch.subject}\n" for patch in series.read())
  for name, notice in (
    ("NOTICE", f"{read_text(ROOT / 'NOTICE')}\nThe patches:\n{subjects}"),
    (
      "README.md",
      f"**{version} is a modified JAX, not an official release.** NOTICE "
      "lists the changes. JAX's own description follows.\n\n",
    ),
  ):
    path = source / name
    original = read_text(path) if path.exists() else ""
    path.write_text(notice + original, encoding="utf-8")


def _build(source: pathlib.Path, name: str) -> pathlib.Path:
  """Builds a wheel, which takes the place of that name's others in dist/."""
  with scratch() as folder:
    pip(
      *("wheel", "--no-deps", "--wheel-dir", folder, source),
      failure=f"The {name} wheel did not build.",
    )
    DIST.mkdir(exist_ok=True)
    for old in DIST.glob(f"{name}-*.whl"):
      old.unlink()
    (wheel,) = folder.glob("*.whl")
    return pathlib.Path(shutil.move(wheel, DIST))


def fork() -> pathlib.Path:
  tree.import_series()
  version = fork_version()
  for wheel in DIST.glob(f"jax-{version}-*.whl"):
    return wheel
  say(f"Building jax {version}")
  with scratch() as source:
    tree.git("checkout-index", "--all", f"--prefix={source}/")
    _stamp_version(source, version)
    _stamp_notices(source, version)
    return _build(source, "jax")


def _require_compiler() -> None:
  chosen = os.environ.get("CXX", "").strip()
  # CXX may be a path with spaces, or a command with arguments.
  names = [chosen, chosen.split()[0]] if chosen else ["c++", "g++", "clang++"]
  if not any(shutil.which(name) for name in names):
    cause = f"CXX={chosen} is not a program" if chosen else "none was found"
    raise BuildError(
      f"jaxmpi needs a C++ compiler, and {cause}. Install one (`apt install "
      "g++`, `dnf install gcc-c++`, `xcode-select --install`), or set CXX to "
      "yours."
    )


def extension() -> pathlib.Path:
  sources = digest(
    digest_folder(EXTENSION), sdist.read_pin().text(), sys.version
  )
  stamp = CACHE / "jaxmpi-built"
  for wheel in DIST.glob("jaxmpi-*.whl"):
    if stamp.exists() and stamp.read_text() == digest(
      sources, wheel.read_bytes()
    ):
      return wheel
  _require_compiler()
  say("Building jaxmpi")
  wheel = _build(EXTENSION, "jaxmpi")
  stamp.write_text(digest(sources, wheel.read_bytes()))
  return wheel


def both() -> tuple[pathlib.Path, pathlib.Path]:
  """Leaves the two wheels, and no others, in dist/."""
  wheels = fork(), extension()
  for other in set(DIST.glob("*.whl")) - set(wheels):
    other.unlink()
  return wheels
