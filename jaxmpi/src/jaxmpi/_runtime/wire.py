"""The values that both Python and C++ read.

native/core/wire.h declares each of them too, and tests/wire_test.py fails if
the two differ.
"""

import enum
from typing import Any, NamedTuple


class _Named(enum.IntEnum):
  def __repr__(self) -> str:
    return self.name


class Role(_Named):
  """Why a call is made."""

  PRIMAL = 0
  TANGENT = 1
  BACKWARD = 2
  REPLAY = 3


class Channel(_Named):
  """How a point-to-point message travels."""

  PLAIN = 0  # The user's message.
  NUMBERED = 1  # The user's message, which will have derivatives.
  SHADOW = 2  # A derivative or a replay that goes the same way.
  REVERSED = 3  # One that goes back from the receiver.


class Reducer(_Named):
  """The predefined operations of MPI."""

  SUM = 0
  PROD = 1
  MAX = 2
  MIN = 3
  BAND = 4
  BOR = 5
  BXOR = 6
  LAND = 7
  LOR = 8
  LXOR = 9


class Envelope(NamedTuple):
  """Says which point-to-point message is meant. It is an array of int32."""

  peer: Any
  tag: Any
  id_low: int = 0  # These two name a message that has derivatives.
  id_high: int = 0
  status: int = 0  # The id of the MPI.Status to fill, if any.
  request: int = 0  # The id of the request, once the message is posted.


class Form(NamedTuple):
  """What every handler is told of its call. It is an array of int64.

  If the call is marked, the size of each leaf in a row comes after it.
  """

  comm: int
  size: int  # Of the communicator that it was compiled for.
  rank: int  # That it was compiled for, or -1 if any may run it.
  role: int
  inputs: int  # How many operands are arrays of rows, and how many results.
  outputs: int
  digest: int  # Of its signature.
  collective: int
  follows: int  # See _core/extras.py.
  numbered: int
  sends_flags: int  # See Operation.
