"""Blocking messages between two ranks. They take every dtype, and PRNG keys.

Peers and tags may be traced integers.
"""

import enum
import functools
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike
from mpi4py import MPI

from jaxmpi import _envelope
from jaxmpi._dispatch import run, without_result
from jaxmpi._message_ops import Channel, Idle, Recv, Send, Sendrecv
from jaxmpi._packing import Packed, PyTree
from jaxmpi._primitive import Chain, Token, has_derivative
from jaxmpi._site import Site, call_site


def send(
  x: PyTree,
  dest: ArrayLike,
  *,
  tag: ArrayLike = 0,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Token | None:
  """Sends `x` to rank `dest`, which must receive the same shape and dtype.

  Adjoint: `recv`.
  """
  site = call_site("send", comm)
  to = _unless_idle(_envelope.outgoing(site, dest, tag), dest, tag)
  return without_result(
    run(site, token, _exchange, (Source.RANK,), x, to, None, None)
  )


def recv(
  x: PyTree,
  source: ArrayLike = MPI.ANY_SOURCE,
  *,
  tag: ArrayLike = MPI.ANY_TAG,
  comm: MPI.Intracomm | None = None,
  status: MPI.Status | None = None,
  token: Token | None = None,
) -> Any:
  """Returns a message from rank `source`. `x` gives its shape and dtype.

  From `PROC_NULL` it returns `x`. `status` is filled once the call has run:
  after a `jit`, wait for its result or call `jax.effects_barrier()`.

  Adjoint: `send`, to the source and with the tag that matched.
  """
  site = call_site("recv", comm)
  return _receive(site, token, None, None, x, source, tag, status)


def sendrecv(
  sendbuf: PyTree,
  recvbuf: PyTree,
  source: ArrayLike,
  dest: ArrayLike,
  *,
  sendtag: ArrayLike = 0,
  recvtag: ArrayLike = MPI.ANY_TAG,
  comm: MPI.Intracomm | None = None,
  status: MPI.Status | None = None,
  token: Token | None = None,
) -> Any:
  """Does `send(sendbuf, dest)` and `recv(recvbuf, source)` at once.

  A ring of these cannot deadlock. The result has the shape and dtype of
  `recvbuf`, which need not be those of `sendbuf`.

  Adjoint: `sendrecv`, with the peers and the tags swapped.
  """
  site = call_site("sendrecv", comm)
  to = _unless_idle(_envelope.outgoing(site, dest, sendtag), dest, sendtag)
  return _receive(site, token, sendbuf, to, recvbuf, source, recvtag, status)


class Source(enum.IntEnum):
  """What is known of a source while tracing."""

  RANK = enum.auto()
  NULL = enum.auto()
  ANY = enum.auto()
  TRACED = enum.auto()


def _receive(
  site: Site,
  token: Token | None,
  sendbuf: PyTree,
  to: ArrayLike | None,
  recvbuf: PyTree,
  source: Any,
  tag: Any,
  status: MPI.Status | None,
) -> Any:
  origin: ArrayLike | None = _envelope.incoming(site, source, tag, status)
  if status is None:
    origin = _unless_idle(origin, source, tag)
  kind = source_kind(source)
  result = run(site, token, _exchange, (kind,), sendbuf, to, recvbuf, origin)
  if status is not None:
    jax.effects_barrier()
  return result


_SPECIAL_SOURCES = {MPI.PROC_NULL: Source.NULL, MPI.ANY_SOURCE: Source.ANY}


def source_kind(source: Any) -> Source:
  if isinstance(source, jax.core.Tracer):
    return Source.TRACED
  return _SPECIAL_SOURCES.get(int(source), Source.RANK)


def _unless_idle[T](envelope: T, peer: Any, tag: Any) -> T | None:
  """None if a handler would have nothing to send, and no tag to check."""
  null = source_kind(peer) == Source.NULL
  return None if null and not isinstance(tag, jax.core.Tracer) else envelope


def _exchange(
  chain: Chain,
  source: Source,
  sendbuf: PyTree,
  to: Array | None,
  recvbuf: PyTree,
  origin: Any,
) -> PyTree:
  def posted(buffers: list[Array], envelope: Array | None) -> list[Array]:
    if envelope is not None:
      return buffers
    for buffer in buffers:
      chain(Idle(), buffer[:0])
    return []

  outgoing, incoming = posted(Packed(sendbuf).buffers, to), Packed(recvbuf)
  likes = [buffer[:0] for buffer in posted(incoming.buffers, origin)]
  wildcard = source == Source.ANY
  if len(outgoing) == len(likes) == 1 and (
    has_derivative(outgoing[0]) == has_derivative(likes[0])
  ):
    results = [chain(Sendrecv(wildcard), outgoing[0], likes[0], to, origin)]
  else:
    results, envelope = [], origin
    messages = [*outgoing, *likes]
    first = next((i for i, x in enumerate(messages) if has_derivative(x)), 0)
    for i, x in enumerate(messages):
      place = Channel.PLAIN, i == len(messages) - 1, i == first
      if i < len(outgoing):
        chain(Send(*place), x, to)
        continue
      y, matched = chain.bind(Recv(*place, wildcard), x, envelope)
      results.append(y)
      if source in (Source.ANY, Source.TRACED):
        envelope = matched  # The other dtypes come from the same sender.
  return delivered(source, origin, recvbuf, incoming, results)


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
    keep = functools.partial(
      jax.lax.select, origin[_envelope.PEER] == MPI.PROC_NULL
    )
    results = list(map(keep, incoming.buffers, results))
  return incoming.unpack(results)
