"""Envelopes: the peer, tag and status of a point-to-point message.

An envelope is an operand, so calls that differ in it alone share a compiled
program.
"""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import ArrayLike
from mpi4py import MPI

from jaxmpi._core.packing import Packed, PyTree
from jaxmpi._core.primitive import (
  Operation,
)
from jaxmpi._core.site import Site
from jaxmpi._runtime import jax_internals, library, statuses
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Envelope

AVAL = ShapedArray((len(Envelope._fields),), np.dtype(np.int32))
_PEER = Envelope._fields.index("peer")


class Enveloped(Operation):
  """An operation that takes envelopes, and returns the one that it got."""

  symmetric = True

  def results(
    self, comm: Communicator, *operands: ShapedArray
  ) -> list[ShapedArray]:
    return [*super().results(comm, *operands), AVAL]

  def agreed(self) -> None:
    return None


class Source(enum.IntEnum):
  """What is known of a source while tracing."""

  RANK = enum.auto()
  NULL = enum.auto()
  ANY = enum.auto()
  TRACED = enum.auto()


_SPECIAL_SOURCES = {MPI.PROC_NULL: Source.NULL, MPI.ANY_SOURCE: Source.ANY}


def source_kind(source: Any) -> Source:
  if isinstance(source, jax.core.Tracer):
    return Source.TRACED
  return _SPECIAL_SOURCES.get(int(source), Source.RANK)


def outgoing(site: Site, dest: Any, tag: Any) -> ArrayLike:
  return _envelope(
    _field(site, "dest", dest, site.comm.size - 1, "PROC_NULL"),
    _field(site, "a tag", tag, library.max_tag),
    status=0,
  )


def incoming(site: Site, source: Any, tag: Any, status: Any) -> ArrayLike:
  last = site.comm.size - 1
  return _envelope(
    _field(site, "source", source, last, "PROC_NULL", "ANY_SOURCE"),
    _field(site, "a tag", tag, library.max_tag, "ANY_TAG"),
    status=_status_id(site, status),
  )


def _envelope(peer: Any, tag: Any, status: int) -> ArrayLike:
  if not (isinstance(peer, int) and isinstance(tag, int)):
    return jnp.array(Envelope(peer, tag, status=status), np.int32)
  if jax_internals.is_eager():
    if not (kept := _on_device(peer, tag, status)).is_deleted():
      return kept
  return np.array(Envelope(peer, tag, status=status), np.int32)


@functools.lru_cache(1024)
def _on_device(peer: int, tag: int, status: int) -> jax.Array:
  """Saves an eager call the transfer, which takes as long as the rest."""
  return jax.device_put(np.array(Envelope(peer, tag, status=status), np.int32))


def _field(site: Site, what: str, value: Any, last: int, *names: str) -> Any:
  """Checks a peer or tag. The handler checks the range of a traced one."""
  if type(value) is int and 0 <= value <= last:
    return value
  if isinstance(value, jax.core.Tracer):
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
      found = jax.typeof(value).str_short()
      raise TypeError(site.fault(f"an integer as {what}", found))
    if value.dtype.itemsize < 4 or value.dtype == np.int32:
      return value.astype(np.int32)
    # A value that wrapped around could pass for a valid one.
    narrow = value.astype(np.int32)
    fits = (narrow.astype(value.dtype) == value) & ((narrow < 0) == (value < 0))
    return jnp.where(fits, narrow, np.iinfo(np.int32).min)
  value = site.integer(what, value)
  if 0 <= value <= last or value in (getattr(MPI, name) for name in names):
    return value
  expected = ", or ".join([f"{what} from 0 to {last}", *names])
  raise ValueError(site.fault(expected, value))


def _status_id(site: Site, status: Any) -> int:
  if status is None:
    return 0
  if not isinstance(status, MPI.Status):
    raise TypeError(site.fault("an MPI.Status as status", repr(status)))
  return statuses.id_of(status)


def delivered(
  source: Source,
  origin: Array,
  recvbuf: PyTree,
  incoming: Packed,
  results: list[Array],
) -> PyTree:
  """What a receive returns: the message, or from PROC_NULL its buffer."""
  if source == Source.NULL:
    return recvbuf
  if source == Source.TRACED:
    keep = functools.partial(jax.lax.select, origin[_PEER] == MPI.PROC_NULL)
    results = list(map(keep, incoming.buffers, results))
  return incoming.unpack(results)
