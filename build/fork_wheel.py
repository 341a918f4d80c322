"""Builds the fork's wheel, only when the patches have changed."""

import pathlib
import re

import sdist
import series
import tree
import wheels
from project import (
  DIST,
  ROOT,
  BuildError,
  digest,
  read_text,
  say,
  scratch,
)


def version() -> str:
  """Returns a version that changes with the patches, so pip reinstalls."""
  recipe = read_text(pathlib.Path(__file__)), read_text(ROOT / "NOTICE")
  # The letter stops pip from normalising a digest of digits as a number.
  label = f"h{digest(tree.sources_digest(), *recipe)[:8]}"
  return f"{sdist.read_pin().version}+fork.{label}"


def pins() -> list[str]:
  """The requirements that this build of the fork meets, and no other JAX."""
  return [f"jax=={version()}", f"jaxlib=={sdist.read_pin().version}"]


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
        f"`{start}`, not one. Adapt _stamp_version in build/fork_wheel.py."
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


def wheel() -> pathlib.Path:
  tree.import_series()
  for built in DIST.glob(f"jax-{version()}-*.whl"):
    return built
  say(f"Building jax {version()}")
  with scratch() as source, scratch() as folder:
    tree.git("checkout-index", "--all", f"--prefix={source}/")
    _stamp_version(source, version())
    _stamp_notices(source, version())
    return wheels.publish(wheels.build(source, folder))


def write_constraints() -> pathlib.Path:
  path = DIST / "constraints.txt"
  note = "# Keeps pip from replacing the fork with another JAX."
  path.write_text("\n".join([note, *pins(), ""]))
  return path
