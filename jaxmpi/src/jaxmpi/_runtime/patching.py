"""Changes mpi4py's classes, which Python holds immutable.

A subclass of ours would miss the objects that mpi4py makes.
"""

import ctypes
from typing import Any

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, of Python's stable ABI.


def set_attribute(cls: Any, name: str, value: Any) -> None:
  """Sets it by an ordinary assignment, which subclasses follow.

  The flag that forbids it is the only word that we write, and it is put back.
  """
  flags = cls.__flags__
  words = ctypes.cast(id(cls), ctypes.POINTER(ctypes.c_ulong))
  size = type.__basicsize__ // ctypes.sizeof(ctypes.c_ulong)
  index = words[:size].index(flags)
  words[index] &= ~_IMMUTABLE
  try:
    setattr(cls, name, value)
  finally:
    words[index] |= flags & _IMMUTABLE
