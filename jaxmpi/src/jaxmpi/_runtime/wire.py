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
  serial: int = -1  # These two name a message that has derivatives.
  mark: int = 0
  status: int = 0  # The id of the MPI.Status to fill, if any.
  request: int = 0  # The id of the request, once the message is posted.
