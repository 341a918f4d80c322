"""The point-to-point operations, and their derivatives.

A differentiated message is numbered at both ends. Its derivatives and replays
then go on the shadow communicator, under the envelope that the message got.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxmpi import _envelope
from jaxmpi._communicator import Communicator
from jaxmpi._primitive import Arrays, Chain, Operation


class Channel(enum.IntEnum):
  """As Channel in native/messages.h."""

  PLAIN = 0  # The user's message.
  NUMBERED = 1  # The user's message, which will have derivatives.
  SHADOW = 2  # A derivative or a replay that goes the same way.
  REVERSED = 3  # One that goes back from the receiver.

  def __repr__(self) -> str:
    return self.name


class Enveloped(Operation):
  """An operation that takes envelopes, and returns the one that it got."""

  def results(
    self, comm: Communicator, *operands: ShapedArray
  ) -> list[ShapedArray]:
    return [*super().results(comm, *operands), _envelope.AVAL]


@dataclass(frozen=True)
class Message(Enveloped):
  """One half of a message.

  A call of the user's is a run of sends, then a run of receives. Only the
  `last` of them waits for the sends to leave, so that they act as one
  `MPI_Sendrecv`. In the backward pass the `first` comes last.
  """

  channel: Channel
  last: bool
  first: bool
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
  ) -> tuple[Arrays, Array]:
    if self._on_shadow():
      return primal.bind(self, *operands), tangent(self, *tangents, operands[1])
    y, got = primal.bind(replace(self, channel=Channel.NUMBERED), *operands)
    dy = tangent(self._shadow(), *tangents, got)
    return [y, got], dy

  def transpose(self, chain: Chain, ct: Array, *operands: Any) -> Arrays:
    envelope = operands[1]
    if self.any_source or ad.is_undefined_primal(envelope):
      expected = "a source that is known without running the function"
      found = "ANY_SOURCE" if self.any_source else "one from a message"
      advice = "Name the source, or use jax.vjp."
      raise ValueError(chain.site.fault(expected, found, advice))
    back = Channel.REVERSED
    channel = Channel.SHADOW if self.channel == back else back
    opposite = Recv if isinstance(self, Send) else Send
    op = opposite(
      channel,
      last=self.first,
      first=self.last,
      matched=self.matched,
      detached=self.detached,
    )
    return [chain(op, ct, envelope)]

  def replay[T](
    self, operands: Sequence[T], results: Sequence[T]
  ) -> tuple[Operation, Sequence[T]] | None:
    if self._on_shadow():
      return self, operands
    if self.channel == Channel.PLAIN:
      return None
    return self._shadow(), [operands[0], results[1]]


class Send(Message):
  def rows(self, comm: Communicator) -> tuple[int, int]:
    return 1, 0


class Recv(Message):
  """From PROC_NULL it gets zeros, which keeps it linear."""

  def rows(self, comm: Communicator) -> tuple[int, int]:
    return 0, 1


class Idle(Operation):
  """A message to or from PROC_NULL, where that is known while tracing.

  It compiles to nothing. It is still linear and always active where the message
  would be, so a rank at a boundary transforms as its peers do.
  """

  handler = None

  def rows(self, comm: Communicator) -> tuple[int, int]:
    return 0, 0

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)


@dataclass(frozen=True)
class Sendrecv(Enveloped):
  """A `Send` and a `Recv` in one call, which saves a copy.

  It is differentiated as the two. A peer that receives, and only then sends,
  waits for our tangent while we would still wait for its message.
  """

  any_source: bool
  data_operands = 2
  _send = Send(Channel.PLAIN, last=False, first=True)

  @property
  def _recv(self) -> Recv:
    return Recv(Channel.PLAIN, True, False, self.any_source)

  def rows(self, comm: Communicator) -> tuple[int, int]:
    return 1, 1

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Array]:
    self._send.jvp(primal, tangent, operands[0::2], tangents[:1])
    return self._recv.jvp(primal, tangent, operands[1::2], tangents[1:])

  def transpose(self, chain: Chain, ct: Array, *operands: Any) -> Arrays:
    (nothing,) = self._recv.transpose(chain, ct, *operands[1::2])
    x = operands[0]
    aval = x.aval if ad.is_undefined_primal(x) else x
    like = jnp.zeros((0, *aval.shape[1:]), aval.dtype)
    return [*self._send.transpose(chain, like, *operands[0::2]), nothing]

  def replay[T](self, operands: Sequence[T], results: Sequence[T]) -> None:
    return None
