"""Blocking messages between two ranks. They take every dtype, and PRNG keys.

Peers and tags may be traced integers.

A differentiated message carries an id from its sender. Its derivatives and
replays then go on the shadow communicator, under the envelope that it got.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad
from jax.typing import ArrayLike
from mpi4py import MPI

from jaxmpi._core.dispatch import run, without_result
from jaxmpi._core.packing import Packed, PyTree
from jaxmpi._core.primitive import (
  Arrays,
  Chain,
  Operation,
  RowCounts,
  Token,
  has_derivative,
)
from jaxmpi._core.site import Contents, Site, call_site
from jaxmpi._ops import envelopes
from jaxmpi._ops.envelopes import Enveloped, Source
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Channel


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
  to = _unless_idle(envelopes.outgoing(site, dest, tag), dest, tag)
  return without_result(run(site, token, _exchange, x, to))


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
  to = _unless_idle(envelopes.outgoing(site, dest, sendtag), dest, sendtag)
  return _receive(site, token, sendbuf, to, recvbuf, source, recvtag, status)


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
  origin: ArrayLike | None = envelopes.incoming(site, source, tag, status)
  if status is None:
    origin = _unless_idle(origin, source, tag)
  args = sendbuf, to, recvbuf, origin
  kind = envelopes.source_kind(source)
  result = run(site, token, _exchange, *args, source=kind)
  if status is not None:
    jax.effects_barrier()
  return result


def _unless_idle[T](envelope: T, peer: Any, tag: Any) -> T | None:
  """None if a handler would have nothing to send, and no tag to check."""
  null = envelopes.source_kind(peer) == Source.NULL
  return None if null and not isinstance(tag, jax.core.Tracer) else envelope


def _exchange(
  chain: Chain,
  sendbuf: PyTree,
  to: Array | None,
  recvbuf: PyTree = None,
  origin: Any = None,
  source: Source | None = None,
) -> PyTree:
  """Sends, then receives if there is a `source`: a message for each dtype."""

  def posted(packed: Packed, envelope: Array | None) -> list[Any]:
    if envelope is not None:
      return packed.parts()
    for buffer, contents in packed.parts():
      chain.carrying(contents)(Idle(), buffer[:0])
    return []

  outgoing, incoming = posted(Packed(sendbuf), to), Packed(recvbuf)
  likes = [(x[:0], contents) for x, contents in posted(incoming, origin)]
  messages = [*outgoing, *likes]
  active = [has_derivative(x) for x, _ in messages]
  wildcard = source == Source.ANY
  if len(outgoing) == len(likes) == 1 and active[0] == active[1]:
    (x, sent), (like, received) = messages
    op = Sendrecv(any_source=wildcard, received=received)
    results = [chain.carrying(sent)(op, x, like, to, origin)]
  else:
    results, envelope = [], origin
    first = active.index(True) if any(active) else 0
    for i, (x, contents) in enumerate(messages):
      chain.carrying(contents)
      place = {"first": i == first, "last": i == len(messages) - 1}
      if i < len(outgoing):
        chain(Send(Channel.PLAIN, **place), x, to)
        continue
      receive = Recv(Channel.PLAIN, any_source=wildcard, **place)
      y, matched = chain.bind(receive, x, envelope)
      results.append(y)
      if source in (Source.ANY, Source.TRACED):
        envelope = matched  # The other dtypes come from the same sender.
  if source is None:
    return None
  return envelopes.delivered(source, origin, recvbuf, incoming, results)


@dataclass(frozen=True)
class Message(Enveloped):
  """One half of a message.

  A call of the user's is a run of sends, then a run of receives. Only the
  `last` of them waits for the sends to leave, so that they act as one
  `MPI_Sendrecv`. In the backward pass the `first` comes last.
  """

  channel: Channel
  _: KW_ONLY
  first: bool = False
  last: bool = False
  any_source: bool = False
  matched: bool = False  # Whether the envelope is that of a message that ran.
  detached: bool = False  # Of a non-blocking call: no `last` waits for it.

  def batched_envelopes_are_copies(self) -> bool:
    return self.matched

  def _on_shadow(self) -> bool:
    return self.channel >= Channel.SHADOW

  def _shadow(self) -> Self:
    return replace(self, channel=Channel.SHADOW, any_source=False, matched=True)

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    if self._on_shadow():
      results = primal.bind(self, *operands)
      return results, [tangent(self, *tangents, operands[1])]
    y, got = primal.bind(replace(self, channel=Channel.NUMBERED), *operands)
    dy = tangent(self._shadow(), *tangents, got)
    return [y, got], [dy]

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    envelope = operands[1]
    if self.any_source or ad.is_undefined_primal(envelope):
      expected = "a source that is known without running the function"
      found = "ANY_SOURCE" if self.any_source else "one from a message"
      advice = "Name the source, or use jax.vjp."
      raise ValueError(chain.site.fault(expected, found, advice))
    back = Channel.REVERSED
    channel = Channel.SHADOW if self.channel == back else back
    opposite = Recv if isinstance(self, Send) else Send
    # The backward pass makes a run of calls in the opposite order.
    op = opposite(
      channel,
      last=self.first,
      first=self.last,
      matched=self.matched,
      detached=self.detached,
    )
    return [chain(op, *cts, envelope)]

  def replay[T](
    self, operands: Sequence[T], results: Sequence[T]
  ) -> tuple[Operation, Sequence[T]] | None:
    if self._on_shadow():
      return self, operands
    if self.channel == Channel.PLAIN:
      return None
    return self._shadow(), [operands[0], results[1]]


class Send(Message):
  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 0


class Recv(Message):
  """From PROC_NULL it gets zeros, which keeps it linear."""

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 0, 1


class Idle(Operation):
  """A message to or from PROC_NULL, where that is known while tracing.

  It compiles to nothing. It is still linear and always active where the message
  would be, so a rank at a boundary transforms as its peers do.
  """

  handler = None

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 0, 0

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)

  def agreed(self) -> None:
    return None


@dataclass(frozen=True)
class Sendrecv(Enveloped):
  """A `Send` and a `Recv` in one call, which saves a copy.

  It is differentiated as the two. A peer that receives, and only then sends,
  waits for our tangent while we would still wait for its message.
  """

  any_source: bool
  received: Contents
  data_operands = 2
  _send = Send(Channel.PLAIN, first=True)

  @property
  def _recv(self) -> Recv:
    return Recv(Channel.PLAIN, last=True, any_source=self.any_source)

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def second_contents(self) -> Contents:
    return self.received

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    self._send.jvp(primal, tangent, operands[0::2], tangents[:1])
    primal.carrying(self.received)
    tangent.carrying(self.received)
    return self._recv.jvp(primal, tangent, operands[1::2], tangents[1:])

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    sent = chain.site.contents
    chain.carrying(self.received)
    (nothing,) = self._recv.transpose(chain, cts, *operands[1::2])
    chain.carrying(sent)
    x = operands[0]
    aval = x.aval if ad.is_undefined_primal(x) else x
    like = jnp.zeros((0, *aval.shape[1:]), aval.dtype)
    return [*self._send.transpose(chain, [like], *operands[0::2]), nothing]

  def replay[T](self, operands: Sequence[T], results: Sequence[T]) -> None:
    return None
