"""Lets mpi4py's objects be static arguments of `jax.jit`.

`jit` hashes its static arguments. mpi4py's classes define equality without a
hash, and are immutable from Python, so their hash slot is filled in place.
"""

import ctypes
import itertools

_PY_TP_HASH = 59  # From Python's stable ABI.

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
  ("PyType_GetSlot", ctypes.pythonapi)
)


def hash_by_identity(cls: type[object]) -> None:
  """Gives `object`'s hash to `cls` and its subclasses, where they have none.

  A hash of the handle would change when the object is freed.
  """
  unhashable = _get_slot(list, _PY_TP_HASH)
  if _get_slot(cls, _PY_TP_HASH) == unhashable:
    words = ctypes.cast(id(cls), ctypes.POINTER(ctypes.c_void_p))
    slot = next(i for i in itertools.count() if words[i] == unhashable)
    words[slot] = _get_slot(object, _PY_TP_HASH)
  for subclass in cls.__subclasses__():
    hash_by_identity(subclass)
