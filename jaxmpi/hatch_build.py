"""Connects the build back end to the repository's tools, in ../build."""

import pathlib
import sys
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

_TOOLS = pathlib.Path(__file__).resolve().parent.parent / "build"
if not (_TOOLS / "extension.py").is_file():
  sys.exit(
    "error: jaxmpi builds only inside its repository, because it requires the "
    "fork that lies beside it. Run `make wheel` in a whole checkout."
  )
sys.path.insert(0, str(_TOOLS))

import extension  # noqa: E402
import native  # noqa: E402
from project import reporting  # noqa: E402


class Metadata(MetadataHookInterface):
  def update(self, metadata: dict[str, Any]) -> None:
    with reporting():
      metadata["version"] = extension.version()
      metadata["dependencies"] = extension.requirements()


class Library(BuildHookInterface):
  def dependencies(self) -> list[str]:
    with reporting():
      return native.requirements()

  def initialize(self, version: str, build_data: dict[str, Any]) -> None:
    with reporting():
      library = native.portable()
    build_data["force_include"][str(library)] = f"jaxmpi/{library.name}"
    build_data["pure_python"] = False
    # The library is loaded by ctypes, so one wheel serves every Python.
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    build_data["tag"] = f"py3-none-{platform}"
