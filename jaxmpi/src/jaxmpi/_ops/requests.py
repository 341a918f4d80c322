"""Messages that are posted now, and waited for later.

Posting returns a ticket: the envelope, with the id of its request. The
derivative of `Isend` is a send that never blocks, and that of `WaitRecv` is a
receive that does. Each is the other's transpose, so the backward pass sends
where the forward pass waited, and waits where it posted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import Packed, PyTree
from jaxmpi._core.primitive import (
  Arrays,
  Chain,
  Operation,
  RowCounts,
  Token,
)
from jaxmpi._core.site import Contents, Site, call_site
from jaxmpi._ops import envelopes
from jaxmpi._ops.envelopes import Enveloped, Source
from jaxmpi._ops.messages import Message, Recv, Send
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Channel


@jax.tree_util.register_pytree_node_class
class Request:
  """A message in flight, from `isend` or `irecv`. Pass it to `wait` once.

  It is a pytree, whose structure does not depend on the peer or the tag.
  """

  def __init__(
    self,
    comm: Communicator,
    tickets: Sequence[Array],
    origin: Array | None = None,
    buffer: PyTree = None,
  ) -> None:
    self._comm = comm
    self._tickets = tickets  # One for each dtype.
    self._origin = origin  # None for a send.
    self._buffer = buffer
    # These two are lost at the edge of a jit or a loop, and only save work.
    self._source = Source.TRACED
    self._waited_in: object = None

  def tree_flatten(self) -> tuple[Any, Communicator]:
    return (self._tickets, self._origin, self._buffer), self._comm

  @classmethod
  def tree_unflatten(cls, comm: Any, children: Any) -> Request:
    return cls(comm, *children)

  def __repr__(self) -> str:
    return f"<jaxmpi.Request of {'isend' if self._origin is None else 'irecv'}>"


def isend(
  x: PyTree,
  dest: ArrayLike,
  *,
  tag: ArrayLike = 0,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Starts to send a copy of `x` to rank `dest`, and returns a `Request`.

  Adjoint: the wait for a receive.
  """
  site = call_site("isend", comm, outlives_call=True)
  return run(site, token, _isend, x, envelopes.outgoing(site, dest, tag))


def irecv(
  x: PyTree,
  source: ArrayLike = MPI.ANY_SOURCE,
  *,
  tag: ArrayLike = MPI.ANY_TAG,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Starts to receive from rank `source`, and returns a `Request`.

  `x` gives the shape and dtype. From `ANY_SOURCE`, it must have only one dtype.

  Adjoint: nothing, as `wait` sends the derivative.
  """
  site = call_site("irecv", comm, outlives_call=True)
  origin = envelopes.incoming(site, source, tag, None)
  kind = envelopes.source_kind(source)
  result = run(site, token, _irecv, x, origin, source=kind)
  (result if token is None else result[0])._source = kind
  return result


def wait(request: PyTree, *, token: Token | None = None) -> Any:
  """Waits for a request, or for each in a pytree of them.

  Returns the message for `irecv` and None for `isend`, in the same pytree. A
  request must be posted and waited for under the same transformations.

  Adjoint: `isend` for a receive, and nothing for a send.
  """
  site = call_site("wait", None)
  requests, tree = jax.tree.flatten(request, lambda r: isinstance(r, Request))
  trace = core.get_opaque_trace_state()
  _check(site, requests, trace)
  sources = tuple(r._source for r in requests)
  returned = run(site, token, _wait, requests, sources=sources)
  for r in requests:
    r._waited_in = trace
  if token is None:
    return jax.tree.unflatten(tree, returned)
  result = jax.tree.unflatten(tree, returned[0])
  return returned[1] if result is None else (result, returned[1])


def _check(site: Site, requests: Sequence[Any], trace: object) -> None:
  seen = set()
  for r in requests:
    if not isinstance(r, Request):
      expected = "requests from jaxmpi's isend or irecv"
      raise TypeError(site.fault(expected, type(r).__name__))
    if id(r) in seen or (r._waited_in is not None and r._waited_in == trace):
      found = "one that was already waited for"
      raise ValueError(site.fault("a request in flight", found))
    seen.add(id(r))
    if any(ticket.shape != envelopes.AVAL.shape for ticket in r._tickets):
      advice = "Wait under the same vmap, or scan over what a scan stacked."
      raise ValueError(site.fault("one request", "a stack of them", advice))


def _isend(chain: Chain, x: PyTree, to: Array) -> Request:
  tickets = [
    chain.carrying(contents).bind(Isend(), buffer, to)[1]
    for buffer, contents in Packed(x).parts()
  ]
  return Request(chain.comm, tickets)


def _irecv(chain: Chain, x: PyTree, origin: Array, source: Source) -> Request:
  parts = Packed(x).parts()
  if source == Source.ANY and len(parts) > 1:
    expected = "one dtype in a message from ANY_SOURCE"
    advice = "Each could come from another rank. Name the source, or use recv."
    raise ValueError(chain.site.fault(expected, len(parts), advice))
  op = Irecv(alone=len(parts) == 1)
  tickets = [
    chain.carrying(contents).bind(op, buffer[:0], origin)[1]
    for buffer, contents in parts
  ]
  return Request(chain.comm, tickets, origin, x)


def _wait(
  chain: Chain, requests: Sequence[Request], sources: Sequence[Source]
) -> list[PyTree]:
  results: list[PyTree] = []
  for source, r in zip(sources, requests, strict=True):
    chain.site = chain.site._replace(comm=r._comm, contents=Contents())
    if r._origin is None:
      for ticket in r._tickets:
        chain(WaitSend(), jnp.zeros(0, bool), ticket)
      results.append(None)
      continue
    packed = Packed(r._buffer)
    buffers = [
      chain.carrying(contents)(WaitRecv(), buffer[:0], r._origin, ticket)
      for (buffer, contents), ticket in zip(
        packed.parts(), r._tickets, strict=True
      )
    ]
    results.append(
      envelopes.delivered(source, r._origin, r._buffer, packed, buffers)
    )
  return results


def _detached(kind: type[Message], **fields: Any) -> Message:
  return kind(Channel.SHADOW, detached=True, **fields)


@dataclass(frozen=True)
class _Half(Enveloped):
  channel: Channel = Channel.PLAIN

  def numbered(self) -> Operation:
    return replace(self, channel=Channel.NUMBERED)

  def replay[T](
    self, operands: Sequence[T], results: Sequence[T]
  ) -> tuple[Operation, Sequence[T]] | None:
    return None


class _Carrier(_Half):
  """A half that takes or gives the data. `blocking` is its counterpart."""

  blocking: type[Message]

  def row_counts(self, comm: Communicator) -> RowCounts:
    return (1, 0) if self.blocking is Send else (0, 1)

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    y, got = primal.bind(self.numbered(), *operands)
    shadow = _detached(self.blocking, matched=True)
    return [y, got], [tangent(shadow, *tangents, got)]

  def replay[T](
    self, operands: Sequence[T], results: Sequence[T]
  ) -> tuple[Operation, Sequence[T]] | None:
    if self.channel == Channel.PLAIN:
      return None
    return _detached(self.blocking, matched=True), [operands[0], results[1]]


class Isend(_Carrier):
  blocking = Send

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    return _detached(Send).transpose(chain, cts, *operands)


@dataclass(frozen=True)
class Irecv(_Half):
  alone: bool = True  # Whether its pytree has no other dtype.

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 0, 0

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    nothing, ticket = primal.bind(self.numbered(), *operands)
    return [nothing, ticket], [jnp.zeros_like(nothing)]

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    return [chain(Span(opens=False), *cts, operands[1])]


class WaitRecv(_Carrier):
  """Takes the envelope as posted, then the ticket.

  Only the first is known to `linear_transpose`, which posts nothing.
  """

  blocking = Recv

  def batched_envelopes_are_copies(self) -> bool:
    return True

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    (nothing,) = _detached(Recv).transpose(chain, cts, *operands)
    return [chain(Span(opens=True), nothing, operands[1])]


class WaitSend(_Half):
  """Takes no floats, so it has no derivative."""

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 0, 0

  def batched_envelopes_are_copies(self) -> bool:
    return True


@dataclass(frozen=True)
class Span(Enveloped):
  """Marks where a receive that never ran would have been in flight.

  It has no number, so its transpose is matched by order alone. That is right
  unless another from the same peer, with the same tag, falls in its span.
  """

  opens: bool

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 0, 0

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    return primal.bind(self, *operands), tangents

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    return [chain(Span(opens=not self.opens), *cts, operands[1])]
