"""Makes a second import of jaxmpi give the modules of the first.

The C++ library, MPI and JAX's compiled programs all outlive the modules. Fresh
ones would give the id of one communicator to another.
"""

import sys

_first = vars(sys).setdefault("_jaxmpi_modules", {})
sys.modules.update(_first)


def is_first() -> bool:
  return not _first


def remember() -> None:
  _first.update(
    (name, module)
    for name, module in list(sys.modules.items())
    if name.startswith("jaxmpi._") and name != __name__
  )
