"""The C++ library: its functions, and the handlers that it gives XLA."""

import ctypes
import os
import re
import threading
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

_PATH = str(resources.files("jaxmpi") / "libjaxmpi.so")
native = ctypes.CDLL(_PATH)
holding_gil = ctypes.PyDLL(
  _PATH
)  # For calls too short to be worth its release.
holding_gil.jaxmpi_enter_foreign.argtypes = [c_void_p, c_char_p]
holding_gil.jaxmpi_enter_foreign.restype = c_void_p
holding_gil.jaxmpi_leave_foreign.argtypes = [c_void_p]
native.jaxmpi_load.restype = c_char_p
native.jaxmpi_start.argtypes = [c_bool, c_double, ctypes.POINTER(c_int), c_int]
native.jaxmpi_add_communicator.restype = c_void_p
native.jaxmpi_add_communicator.argtypes = [
  c_void_p,
  c_bool,
  c_char_p,
  c_uint64,
  c_bool,
  c_int,
  c_int,
  ctypes.POINTER(c_int),
]
native.jaxmpi_set_id.argtypes = [c_void_p, c_int64]
native.jaxmpi_note_unreceived.argtypes = [c_void_p]
native.jaxmpi_is_in_use.argtypes = [c_void_p]
native.jaxmpi_is_in_use.restype = c_bool
native.jaxmpi_holds_receives.restype = c_bool
native.jaxmpi_stay_behind_held.argtypes = [c_void_p, ctypes.POINTER(c_int)]
native.jaxmpi_stay_behind_held.restype = c_bool
native.jaxmpi_remove_communicator.argtypes = [c_void_p]
native.jaxmpi_set_status.argtypes = [c_int, c_void_p]
native.jaxmpi_new_frame.restype = c_void_p

# `load` sets these.
max_tag = 0
loses_wildcards = False  # See native/shadow/wildcards.h.
parameters: dict[str, list[str]] = {}  # Their names, for each handler.


def target(handler: str) -> str:
  """The name under which XLA knows a handler."""
  return f"jaxmpi_{handler}"


def load(world: MPI.Intracomm) -> None:
  """Points the library at mpi4py's MPI, and XLA at the library's handlers."""
  global max_tag, loses_wildcards
  max_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
  constants = _constants(world)
  loses_wildcards = constants["loses_wildcards"]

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
  for name in map(target, ("join", "split")):
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(native, name)))


def start(check: bool, timeout: float) -> None:
  """Starts the watchdog, which must tell Python's threads from MPI's."""
  ids = [thread.native_id or 0 for thread in threading.enumerate()]
  native.jaxmpi_start(check, timeout, (c_int * len(ids))(*ids), len(ids))


def _constants(world: MPI.Intracomm) -> dict[str, Any]:
  """What native/mpi/api.h asks for by name."""
  status = MPI.Status()
  status.source, status.tag = 1001, 1002
  words = status.tomemory().tolist()
  is_mpich = MPI.get_vendor()[0] == "MPICH"
  mpich_on_one_host = is_mpich and _is_on_one_host(world)
  return vars(MPI) | {
    "shadow": world.Dup(),
    "labels": world.Dup(),
    "neighbours": world.Dup(),
    "world_rank": world.rank,
    "world_size": world.size,
    "max_tag": max_tag,
    "handle_bytes": MPI._sizeof(MPI.Comm),
    "overruns": MPI.get_vendor()[0] == "Open MPI",  # See native/ops/parcel.h.
    "polls_faster": mpich_on_one_host,  # See native/ops/polled.h.
    "loses_wildcards": is_mpich and not mpich_on_one_host and _may_use_ucx(),
    "status_bytes": MPI._sizeof(MPI.Status),
    "status_source_word": words.index(status.source),
    "status_tag_word": words.index(status.tag),
  }


def _is_on_one_host(world: MPI.Intracomm) -> bool:
  host = world.Split_type(MPI.COMM_TYPE_SHARED)
  is_all = host.size == world.size
  host.Free()
  return is_all


def _may_use_ucx() -> bool:
  is_built_in = re.search(r"MPICH Device:.*ucx", MPI.Get_library_version())
  chosen = os.environ.get("MPIR_CVAR_CH4_NETMOD", "")
  return bool(is_built_in) and chosen.lower() != "ofi"


def _register(handler: bytes, names: bytes, address: int) -> None:
  parameters[handler.decode()] = names.decode().split()
  capsule = jax.ffi.pycapsule(c_void_p(address))
  jax.ffi.register_ffi_target(target(handler.decode()), capsule)
