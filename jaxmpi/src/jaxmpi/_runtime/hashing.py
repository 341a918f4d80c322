"""Lets communicators and `MPI.Op`s be static arguments of `jax.jit`.

mpi4py's classes define equality and no hash. jaxlib hashes a static argument in
C++, with no hook, and so do Equinox and any frozen dataclass that holds one. So
the classes themselves must gain a hash.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from jaxmpi._runtime import attributes, patching

_serials = itertools.count(1)
_lock = threading.RLock()


def install() -> None:
  keyval = attributes.new_keyval()
  _give_hash(MPI.Comm, lambda comm: _serial(comm, keyval))
  _give_hash(MPI.Op, lambda op: op.handle)


def _serial(comm: MPI.Comm, keyval: int) -> int:
  """A number that MPI keeps with the communicator, so equal objects share it.

  The handle would not do. MPI gives that of a freed communicator to a new one,
  which would then find the old one's programs in JAX's caches.
  """
  if not comm or MPI.Is_finalized():
    return 0
  with _lock:
    serial: Any = comm.Get_attr(keyval)
    if serial is None:
      comm.Set_attr(keyval, serial := next(_serials))
  return serial


def _give_hash(cls: Any, function: Callable[[Any], int]) -> None:
  if cls.__hash__ is None:
    patching.set_attribute(cls, "__hash__", function)
