"""Builds jaxmpi's wheel, only when its sources or the fork have changed."""

import pathlib
import sys

import fork_wheel
import native
import wheels
from project import (
  DIST,
  EXTENSION,
  digest,
  digest_folder,
  output,
  pip,
  read_text,
  say,
  scratch,
)

_RELEASE = "0.3.0"
_AUDITWHEEL = "auditwheel==6.8.2"


def version() -> str:
  """Returns a version that changes with the code, so pip reinstalls."""
  recipe = read_text(pathlib.Path(__file__))
  sources = digest_folder(EXTENSION), native.sources_digest()
  # The letter stops pip from normalising a digest of digits as a number.
  return f"{_RELEASE}+h{digest(*sources, *requirements(), recipe)[:8]}"


def requirements() -> list[str]:
  return [*fork_wheel.pins(), "mpi4py>=4.1", "numpy"]


def wheel() -> pathlib.Path:
  for built in DIST.glob(f"jaxmpi-{version()}-*.whl"):
    return built
  say(f"Building jaxmpi {version()}")
  pip("install", _AUDITWHEEL)
  with scratch() as folder, scratch() as tagged:
    # With no patcher, it fails if the library needs one that manylinux lacks.
    output(
      *(sys.executable, "-P", "-m", "auditwheel", "repair", "--patcher=none"),
      *("--wheel-dir", tagged, wheels.build(EXTENSION, folder)),
      failure="auditwheel could not tag the jaxmpi wheel as manylinux.",
    )
    return wheels.publish(*tagged.glob("*.whl"))
