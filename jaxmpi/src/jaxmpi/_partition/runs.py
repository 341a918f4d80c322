"""Who owns each index along one axis, and sets of such indices.

All of it is NumPy, as there may be a run for each rank, or for each row.
"""

import hashlib
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

# A row of (start, stop) for each stretch of consecutive indices.
type Spans = np.ndarray

NOBODY = -1  # As an owner.


class Runs:
  """Stretches of an axis, in order, each with its owner."""

  def __init__(self, owners: ArrayLike, lengths: ArrayLike) -> None:
    owners, lengths = np.asarray(owners, int), np.asarray(lengths, int)
    owners, stops = owners[lengths > 0], np.cumsum(lengths[lengths > 0])
    last = np.append(owners[1:] != owners[:-1], True)[: len(owners)]
    self.owners, self.stops = owners[last], stops[last]
    self.lengths = np.diff(self.stops, prepend=0)
    self.length = int(lengths.sum())
    data = self.owners.tobytes() + self.stops.tobytes()
    self._digest = hashlib.blake2b(data, digest_size=8).hexdigest()

  @classmethod
  def even(cls, length: int, parts: int) -> Self:
    return cls([0], [length]).subdivided(parts)

  @classmethod
  def joined(cls, parts: Sequence["Runs"]) -> Self:
    owners = np.concatenate([part.owners for part in parts])
    return cls(owners, np.concatenate([part.lengths for part in parts]))

  def __eq__(self, other: object) -> bool:
    return isinstance(other, Runs) and self._digest == other._digest

  def __hash__(self) -> int:
    return hash(self._digest)

  def __repr__(self) -> str:
    return f"Runs({self._digest})"

  def sliced(self, start: int, stop: int, step: int = 1) -> Self:
    stops = -((start - np.clip(self.stops, start, stop)) // step)
    return type(self)(self.owners, np.diff(stops, prepend=0))

  def reversed(self) -> Self:
    return type(self)(self.owners[::-1], self.lengths[::-1])

  def with_lengths(self, lengths: ArrayLike) -> Self:
    return type(self)(self.owners, lengths)

  def tiled(self, times: int) -> Self:
    if len(self.owners) == 1:
      return self.with_lengths(self.lengths * times)
    return type(self)(np.tile(self.owners, times), np.tile(self.lengths, times))

  def subdivided(self, parts: int) -> Self:
    """Shares each run out evenly among `parts` new owners."""
    owners, lengths = np.arange(parts), self.lengths[:, None]
    shares = lengths // parts + (owners < lengths % parts)
    return type(self)(np.tile(owners, len(lengths)), shares.ravel())

  def spans(self, owner: int) -> Spans:
    its = self.owners == owner
    return np.stack([self.stops[its] - self.lengths[its], self.stops[its]], 1)

  def owners_within(self, spans: Spans) -> np.ndarray:
    overlap = np.diff(count_before(spans, self.stops), prepend=0)
    return np.unique(self.owners[overlap > 0])


def total(spans: Spans) -> int:
  return int(np.sum(spans[:, 1] - spans[:, 0]))


def count_before(spans: Spans, indices: ArrayLike) -> np.ndarray:
  """How many of the indices in sorted `spans` are less than each of these."""
  starts, stops = np.vstack([[0, 0], spans]).T
  i = np.searchsorted(starts, indices, "right") - 1
  return np.cumsum(stops - starts)[i] - np.maximum(stops[i] - indices, 0)


def merged(spans: Spans) -> Spans:
  """Joins each span to the next, if that goes on where it stops."""
  spans = spans[spans[:, 1] > spans[:, 0]]
  if len(spans) < 2:
    return spans
  breaks = spans[1:, 0] != spans[:-1, 1]
  first, last = np.append(True, breaks), np.append(breaks, True)
  return np.stack([spans[first, 0], spans[last, 1]], 1)


def intersection(a: Spans, b: Spans) -> Spans:
  edges = np.union1d(a, b)
  inside = [np.searchsorted(s.ravel(), edges[:-1], "right") % 2 for s in (a, b)]
  return merged(np.stack([edges[:-1], edges[1:]], 1)[inside[0] & inside[1] > 0])
