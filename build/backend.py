"""The build back end (PEP 517) by which `pip install .` gives the fork."""

import os
import pathlib
import shutil
import sys
import tarfile

if sys.version_info < (3, 12):  # noqa: UP036
  sys.exit(
    f"error: JAX needs Python 3.12 or later, and this is {sys.version}. "
    "Install into an environment of a newer Python."
  )

import fork_wheel
import sdist
from project import LOCK, PATCHES, ROOT, locked, reporting, scratch


def build_wheel(
  wheel_directory: str,
  config_settings: object = None,
  metadata_directory: str | None = None,
) -> str:
  # The pip that we start would inherit this, and look for setuptools here.
  # Its exact name varies with pip's version.
  for name in [name for name in os.environ if "_BACKEND_PATH" in name]:
    del os.environ[name]
  with reporting(), locked(LOCK):
    return pathlib.Path(shutil.copy(fork_wheel.wheel(), wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
  """Packs the pin, the patches and these tools, but none of JAX's source."""
  with reporting(), scratch() as folder:
    version = fork_wheel.version()
    top = f"jax-{version}"
    (folder / "PKG-INFO").write_text(
      f"Metadata-Version: 2.1\nName: jax\nVersion: {version}\n"
    )
    sources = [ROOT / name for name in ("pyproject.toml", "LICENSE", "NOTICE")]
    sources += [sdist.PIN, *PATCHES.glob("*"), *ROOT.glob("build/*.py")]
    target = pathlib.Path(sdist_directory, f"{top}.tar.gz")
    with tarfile.open(target, "w:gz") as archive:
      archive.add(folder / "PKG-INFO", f"{top}/PKG-INFO")
      for path in sources:
        archive.add(path, f"{top}/{path.relative_to(ROOT)}")
    return target.name
