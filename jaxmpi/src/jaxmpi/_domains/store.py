"""The folder of a saved state. Only one rank calls these functions.

Each save fills a new subfolder. It takes effect when its index replaces the old
one, so a save that is cut off leaves the last one whole.
"""

import itertools
import json
import os
import pathlib
import re
import shutil
from collections.abc import Sequence
from typing import NamedTuple

INDEX = "jaxmpi.json"
VERSION = 1
_SUBFOLDER = re.compile(r"jaxmpi-arrays-\d+")


class Entry(NamedTuple):
  """What the index says of a leaf."""

  path: str  # In the pytree.
  dtype: str  # JAX's name for it, or the name of a Python scalar's type.
  file: str


def file_name(index: int, path: str) -> str:
  words = re.findall(r"\w+", path, re.ASCII)
  return "-".join([str(index), *words])[:100] + ".npy"


def read(folder: pathlib.Path) -> tuple[pathlib.Path, list[Entry]]:
  """The subfolder and its leaves. A ValueError says what is wrong."""
  text = (folder / INDEX).read_bytes()
  try:
    index = json.loads(text)
    if (version := index["version"]) == VERSION:
      entries = [Entry(**entry) for entry in index["leaves"]]
      names = [index["folder"], *(entry.file for entry in entries)]
      if any(name != pathlib.Path(name).name or name == ".." for name in names):
        raise ValueError
      return folder / index["folder"], entries
  except (ValueError, KeyError, TypeError):
    raise ValueError(f"its {INDEX} is damaged or cut short") from None
  raise ValueError(
    f"it has format version {version}, and this jaxmpi reads version {VERSION}"
  )


def begin(folder: pathlib.Path) -> pathlib.Path:
  """Makes a new subfolder, once it has removed those of saves that failed."""
  folder.mkdir(parents=True, exist_ok=True)
  try:
    _remove_others(read(folder)[0])
  except FileNotFoundError:
    _remove_others(folder / INDEX)
  except ValueError:
    pass  # Any of them may be the last whole one.
  names = (folder / f"jaxmpi-arrays-{n}" for n in itertools.count())
  subfolder = next(name for name in names if not name.exists())
  subfolder.mkdir()
  return subfolder


def commit(subfolder: pathlib.Path, entries: Sequence[Entry]) -> None:
  leaves = [entry._asdict() for entry in entries]
  index = {"version": VERSION, "folder": subfolder.name, "leaves": leaves}
  (subfolder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
  for path in (subfolder / INDEX, subfolder, subfolder.parent):
    _sync(path)
  (subfolder / INDEX).replace(subfolder.parent / INDEX)
  _sync(subfolder.parent)
  _remove_others(subfolder)


def abandon(subfolder: pathlib.Path) -> None:
  """Gives back the room of a save that failed before it took effect."""
  try:
    current = read(subfolder.parent)[0]
  except (FileNotFoundError, ValueError):
    current = None
  if current != subfolder:
    shutil.rmtree(subfolder, ignore_errors=True)


def _remove_others(kept: pathlib.Path) -> None:
  for other in kept.parent.iterdir():
    if other != kept and _SUBFOLDER.fullmatch(other.name):
      shutil.rmtree(other, ignore_errors=True)


def _sync(path: pathlib.Path) -> None:
  descriptor = os.open(path, os.O_RDONLY)
  try:
    os.fsync(descriptor)
  finally:
    os.close(descriptor)
