"""Keeps mpi4py's receives behind those of ours that are held back.

MPI does not know of a held receive, so it would give that one's message to a
later receive of mpi4py's. native/shadow/wildcards.h says why any are held.
"""

import ctypes
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from jaxmpi._runtime import communicators, patching
from jaxmpi._runtime.library import native

type Method = Callable[..., Any]

# What a call does while a held receive could take each message that it could.
_WAITS = {"Recv", "recv", "Probe", "probe", "Mprobe", "mprobe"}
_RETURNS = {"Iprobe": False, "iprobe": False, "Improbe": None, "improbe": None}
# To wait in one of these could hang, as the peer may need us to go on first.
_RAISES = {
  *("Irecv", "irecv", "Isendrecv", "Isendrecv_replace"),
  *("Sendrecv", "sendrecv", "Sendrecv_replace"),
}


def install() -> None:
  for name, receive in ("Recv", _receive_buffer), ("recv", _receive_object):
    method = _probing(vars(MPI.Comm)[name], receive)
    patching.set_attribute(MPI.Comm, name, method)
  for name in _WAITS | _RETURNS.keys() | _RAISES:
    method = vars(MPI.Comm)[name]
    patching.set_attribute(MPI.Comm, name, _queued(method, name, "self"))
  for name in "Probe", "probe", "Iprobe", "iprobe":
    like = "Improbe" if name in _RETURNS else "Mprobe"
    method = _queued(vars(MPI.Message)[name].__func__, like, "comm")
    patching.set_attribute(MPI.Message, name, classmethod(method))


def _receive_buffer(comm: MPI.Comm, buf: Any, tag: int, status: Any) -> None:
  comm.Recv_init(buf).Free()  # A bad buffer raises before a message goes.
  comm.Mprobe(tag=tag).Recv(buf, status)


def _receive_object(comm: MPI.Comm, buf: Any, tag: int, status: Any) -> Any:
  del buf  # It is only room for the pickle, which a probe makes needless.
  return comm.mprobe(tag=tag).recv(status)


def _probing(method: Method, receive: Method) -> Method:
  """Takes a message from ANY_SOURCE by a matched probe, which loses none."""

  @functools.wraps(method)
  def call(
    self: MPI.Comm,
    buf: Any = None,
    source: int = MPI.ANY_SOURCE,
    tag: int = MPI.ANY_TAG,
    status: MPI.Status | None = None,
  ) -> Any:
    if source == MPI.ANY_SOURCE:
      return receive(self, buf, tag, status)
    return method(self, buf, source, tag, status)

  return call


def _queued(method: Method, name: str, comm_parameter: str) -> Method:
  signature = inspect.signature(method)
  tag = "recvtag" if "recvtag" in signature.parameters else "tag"

  @functools.wraps(method)
  def call(*args: Any, **kwargs: Any) -> Any:
    if not native.jaxmpi_holds_receives():
      return method(*args, **kwargs)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if record := communicators.records.get(given[comm_parameter].handle):
      envelope = (ctypes.c_int * 2)(given["source"], given[tag])
      while not native.jaxmpi_stay_behind_held(record.address, envelope):
        if name in _RETURNS:
          return _RETURNS[name]
        if name in _RAISES:
          raise _overtaking(name)
        time.sleep(0)
      given["source"], given[tag] = envelope
    return method(*bound.args, **bound.kwargs)

  return call


def _overtaking(name: str) -> RuntimeError:
  return RuntimeError(
    f"mpi4py's {name} on rank {communicators.world_rank} could take the "
    "message of an earlier jaxmpi.irecv. jaxmpi holds back a receive from "
    "ANY_SOURCE, and those after it, since MPICH with UCX would lose their "
    "messages. Wait for that irecv first, give the two calls different tags, "
    "or start the job with MPIR_CVAR_CH4_NETMOD=ofi."
  )
