"""Builds a wheel with pip, and puts it in dist/."""

import pathlib
import shutil

from project import DIST, pip, show


def build(source: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
  """Builds the wheel of `source` in `folder`, which is empty."""
  pip(
    *("wheel", "--no-deps", "--wheel-dir", folder, source),
    failure=f"The wheel of {show(source)} did not build.",
  )
  (wheel,) = folder.glob("*.whl")
  return wheel


def publish(wheel: pathlib.Path) -> pathlib.Path:
  """Moves a wheel to dist/, in place of the others of that name."""
  DIST.mkdir(exist_ok=True)
  for old in DIST.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
    old.unlink()
  return pathlib.Path(shutil.move(wheel, DIST))
