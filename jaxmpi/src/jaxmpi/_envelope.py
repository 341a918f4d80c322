"""Envelopes: the peer, tag and status of a point-to-point message.

An envelope is an int32 array laid out as Envelope in native/call.h. It is an
operand, so that calls that differ in it alone share a compiled program.
"""

import functools
import itertools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike
from mpi4py import MPI

from jaxmpi import _jax, _native
from jaxmpi._site import Site

AVAL = ShapedArray((5,), np.dtype(np.int32))
PEER = 0
_UNNUMBERED = -1

_status_slots: dict[int, int] = {}
_next_status_slot = itertools.count(1)


def outgoing(site: Site, dest: Any, tag: Any) -> ArrayLike:
  return _envelope(
    _field(site, "dest", dest, site.comm.size - 1, "PROC_NULL"),
    _field(site, "a tag", tag, _native.MAX_TAG),
    0,
  )


def incoming(site: Site, source: Any, tag: Any, status: Any) -> ArrayLike:
  last = site.comm.size - 1
  return _envelope(
    _field(site, "source", source, last, "PROC_NULL", "ANY_SOURCE"),
    _field(site, "a tag", tag, _native.MAX_TAG, "ANY_TAG"),
    0 if status is None else _status_slot(site, status),
  )


def _envelope(peer: Any, tag: Any, status: int) -> ArrayLike:
  fields = [peer, tag, _UNNUMBERED, 0, status]
  if not (isinstance(peer, int) and isinstance(tag, int)):
    return jnp.array(fields, np.int32)
  if _jax.is_eager() and not (kept := _on_device(*fields)).is_deleted():
    return kept
  return np.array(fields, np.int32)


@functools.lru_cache(1024)
def _on_device(*fields: int) -> jax.Array:
  """Saves an eager call the transfer, which takes as long as the rest."""
  return jax.device_put(np.array(fields, np.int32))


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
    limits = np.iinfo(np.int32)
    low = max(limits.min, np.iinfo(value.dtype).min)
    return jnp.clip(value, low, limits.max).astype(np.int32)
  value = site.integer(what, value)
  if 0 <= value <= last or value in (getattr(MPI, name) for name in names):
    return value
  expected = ", or ".join([f"{what} from 0 to {last}", *names])
  raise ValueError(site.fault(expected, value))


def _status_slot(site: Site, status: Any) -> int:
  """A number for `status` that, unlike its address, can outlive it."""
  if not isinstance(status, MPI.Status):
    raise TypeError(site.fault("an MPI.Status as status", repr(status)))
  address = MPI._addressof(status)
  if address not in _status_slots:
    _status_slots[address] = next(_next_status_slot)
    _native.library.jaxmpi_set_status(_status_slots[address], address)
    weakref.finalize(status, _forget_status, address)
  return _status_slots[address]


def _forget_status(address: int) -> None:
  _native.library.jaxmpi_set_status(_status_slots.pop(address), None)
