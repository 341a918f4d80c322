"""The C++ library: its functions, and the handlers that it gives XLA."""

import ctypes
import os
from ctypes import (
  CFUNCTYPE,
  c_bool,
  c_char_p,
  c_double,
  c_int,
  c_int64,
  c_uint64,
  c_void_p,
)
from importlib import resources
from typing import Any

import jax
from mpi4py import MPI

native = ctypes.CDLL(str(resources.files("jaxmpi") / "libjaxmpi.so"))
native.jaxmpi_load.restype = c_char_p
native.jaxmpi_start.argtypes = [c_bool, c_double]
native.jaxmpi_add_communicator.argtypes = [
  c_int64,
  c_void_p,
  c_int,
  c_int,
  c_uint64,
  ctypes.POINTER(c_int),
]
native.jaxmpi_remove_communicator.argtypes = [c_int64]
native.jaxmpi_set_status.argtypes = [c_int, c_void_p]
native.jaxmpi_new_frame.restype = c_void_p

# `load` sets these.
max_tag = 0
parameters: dict[str, list[str]] = {}  # Their names, for each handler.


def target(handler: str) -> str:
  """The name under which XLA knows a handler."""
  return f"jaxmpi_{handler}"


def load(shadow: MPI.Intracomm) -> None:
  """Points the library at mpi4py's MPI, and XLA at the library's handlers."""
  global max_tag
  max_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
  constants = _constants(shadow)

  @CFUNCTYPE(c_int64, c_char_p)
  def constant(name: bytes) -> int:
    value = constants[name.decode()]
    return int(getattr(value, "handle", value))

  if missing := native.jaxmpi_load(os.fsencode(MPI.__file__), constant):
    raise ImportError(
      f"jaxmpi needs MPI 3 or later, but cannot find {os.fsdecode(missing)} "
      f"in the one that mpi4py loaded: {MPI.get_vendor()}."
    )
  visitor = CFUNCTYPE(None, c_char_p, c_char_p, c_void_p)
  native.jaxmpi_each_handler(visitor(_register))


def _constants(shadow: MPI.Intracomm) -> dict[str, Any]:
  """What native/mpi/api.h asks for by name."""
  status = MPI.Status()
  status.source, status.tag = 1001, 1002
  words = status.tomemory().tolist()
  return vars(MPI) | {
    "shadow": shadow,
    "world_rank": MPI.COMM_WORLD.rank,
    "world_size": MPI.COMM_WORLD.size,
    "max_tag": max_tag,
    "handle_bytes": MPI._sizeof(MPI.Comm),
    "status_bytes": MPI._sizeof(MPI.Status),
    "status_source_word": words.index(status.source),
    "status_tag_word": words.index(status.tag),
  }


def _register(handler: bytes, names: bytes, address: int) -> None:
  parameters[handler.decode()] = names.decode().split()
  capsule = jax.ffi.pycapsule(c_void_p(address))
  jax.ffi.register_ffi_target(target(handler.decode()), capsule)
