"""Checks what the C++ includes. import-linter does the same for Python."""

import graphlib
import re

import native
from project import BuildError, read_text, show

# A folder may include only from itself and from those before it.
LAYERS = ("mpi", "core", "shadow", "checks", "ops", "entry")


def check() -> None:
  # A header and its .cc file count as one.
  includes: dict[str, set[str]] = {}
  for path in native.files(".h", ".cc"):
    name = path.relative_to(native.SOURCES).with_suffix("")
    if (layer := name.parts[0]) not in LAYERS:
      raise BuildError(f"{show(path)} must be in one of {', '.join(LAYERS)}.")
    allowed = [
      *LAYERS[: LAYERS.index(layer) + 1],
      *["xla"] * (layer == "entry"),
    ]
    headers = re.findall(r'(?m)^\s*#\s*include\s*"(.*)\.h"', read_text(path))
    for header in headers:
      if header.partition("/")[0] not in allowed or ".." in header:
        raise BuildError(
          f"{show(path)} includes {header}.h, but may include only from "
          f"{', '.join(allowed)}."
        )
    includes.setdefault(str(name), set()).update(set(headers) - {str(name)})
  try:
    graphlib.TopologicalSorter(includes).prepare()
  except graphlib.CycleError as error:
    cycle = " -> ".join(reversed(error.args[1]))
    raise BuildError(f"These include each other: {cycle}.") from None
