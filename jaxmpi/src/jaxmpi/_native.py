"""Loads the C++ library, and points it at the MPI that mpi4py loaded."""

import ctypes
import os
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int64, c_uint64, c_void_p
from importlib import resources
from typing import Any

import jax
from mpi4py import MPI

if not MPI.Is_initialized() or MPI.Is_finalized():
  raise ImportError("jaxmpi must be imported while MPI is initialized.")
if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
  raise ImportError(
    "jaxmpi needs MPI_THREAD_MULTIPLE, as XLA calls MPI from its own threads, "
    f"but MPI was started with thread level {MPI.Query_thread()}. Leave "
    "mpi4py.rc.thread_level at 'multiple', and use an MPI that supports it."
  )

MAX_TAG: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767

library = ctypes.CDLL(str(resources.files("jaxmpi") / "libjaxmpi.so"))
library.jaxmpi_load.restype = c_char_p
library.jaxmpi_add_communicator.argtypes = [
  c_int64,
  c_void_p,
  c_int,
  c_int,
  c_uint64,
  ctypes.POINTER(c_int),
]
library.jaxmpi_remove_communicator.argtypes = [c_int64]
library.jaxmpi_set_status.argtypes = [c_int, c_void_p]
library.jaxmpi_start_watchdog.argtypes = [ctypes.c_double]


def target(operation: str) -> str:
  """The name under which XLA knows an operation's handler."""
  return f"jaxmpi_{operation}"


def load(shadow: MPI.Intracomm, check: bool, timeout: float) -> None:
  """Hands the library its constants, and XLA the library's handlers."""
  status = MPI.Status()
  status.source, status.tag = 1001, 1002
  words = status.tomemory().tolist()
  derived = {
    "shadow": shadow,
    "world_rank": MPI.COMM_WORLD.rank,
    "world_size": MPI.COMM_WORLD.size,
    "max_tag": MAX_TAG,
    "handle_bytes": MPI._sizeof(MPI.Comm),
    "status_bytes": MPI._sizeof(MPI.Status),
    "status_source_word": words.index(status.source),
    "status_tag_word": words.index(status.tag),
  }
  constants: dict[str, Any] = vars(MPI) | derived

  @CFUNCTYPE(c_int64, c_char_p)
  def constant(name: bytes) -> int:
    value = constants[name.decode()]
    return int(getattr(value, "handle", value))

  @CFUNCTYPE(None, c_char_p, c_void_p)
  def register(name: bytes, handler: int) -> None:
    capsule = jax.ffi.pycapsule(c_void_p(handler))
    jax.ffi.register_ffi_target(target(name.decode()), capsule)

  if missing := library.jaxmpi_load(os.fsencode(MPI.__file__), constant):
    raise ImportError(
      f"jaxmpi needs MPI 3 or later, but cannot find {os.fsdecode(missing)} "
      f"in the one that mpi4py loaded: {MPI.get_vendor()}."
    )
  library.jaxmpi_each_handler(register)
  library.jaxmpi_await_finalize()
  ctypes.c_bool.in_dll(library, "jaxmpi_checking").value = check
  library.jaxmpi_start_watchdog(timeout)
