"""The halves of a non-blocking message, and their derivatives.

Posting returns a ticket: the envelope, with the slot of its request. The
derivative of `Isend` is a send that never blocks, and that of `WaitRecv` is a
receive that does. Each is the other's transpose, so the backward pass sends
where the forward pass waited, and waits where it posted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmpi import _native
from jaxmpi._communicator import Communicator
from jaxmpi._message_ops import Channel, Enveloped, Message, Recv, Send
from jaxmpi._primitive import Arrays, Chain, Operation


def _detached(kind: type[Message], **fields: Any) -> Message:
  # A peer may block until its derivative is taken in, while we are elsewhere.
  _native.library.jaxmpi_start_courier()
  return kind(Channel.SHADOW, False, False, detached=True, **fields)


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

  def rows(self, comm: Communicator) -> tuple[int, int]:
    return (1, 0) if self.blocking is Send else (0, 1)

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Array]:
    y, got = primal.bind(self.numbered(), *operands)
    shadow = _detached(self.blocking, matched=True)
    return [y, got], tangent(shadow, *tangents, got)

  def replay[T](
    self, operands: Sequence[T], results: Sequence[T]
  ) -> tuple[Operation, Sequence[T]] | None:
    if self.channel == Channel.PLAIN:
      return None
    return _detached(self.blocking, matched=True), [operands[0], results[1]]


class Isend(_Carrier):
  blocking = Send

  def transpose(self, chain: Chain, ct: Array, *operands: Any) -> Arrays:
    return _detached(Send).transpose(chain, ct, *operands)


@dataclass(frozen=True)
class Irecv(_Half):
  alone: bool = True  # Whether its pytree has no other dtype.

  def rows(self, comm: Communicator) -> tuple[int, int]:
    return 0, 0

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Array]:
    nothing, ticket = primal.bind(self.numbered(), *operands)
    return [nothing, ticket], jnp.zeros_like(nothing)

  def transpose(self, chain: Chain, ct: Array, *operands: Any) -> Arrays:
    return [chain(Span(opens=False), ct, operands[1])]


class WaitRecv(_Carrier):
  """Takes the envelope as posted, then the ticket.

  Only the first is known to `linear_transpose`, which posts nothing.
  """

  blocking = Recv

  def batched_envelopes_are_copies(self) -> bool:
    return True

  def transpose(self, chain: Chain, ct: Array, *operands: Any) -> Arrays:
    (nothing,) = _detached(Recv).transpose(chain, ct, *operands)
    return [chain(Span(opens=True), nothing, operands[1])]


class WaitSend(_Half):
  """Takes no floats, so it has no derivative."""

  def rows(self, comm: Communicator) -> tuple[int, int]:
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

  def rows(self, comm: Communicator) -> tuple[int, int]:
    return 0, 0

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Array]:
    return primal.bind(self, *operands), tangents[0]

  def transpose(self, chain: Chain, ct: Array, *operands: Any) -> Arrays:
    return [chain(Span(not self.opens), ct, operands[1])]
