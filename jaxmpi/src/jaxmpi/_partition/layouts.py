"""Which entries of a whole array each rank holds.

A layout has a cut for each axis of ranks that divides the array. A rank holds
the entries that every cut gives it, in their order in the whole. Several cuts
may divide one axis, so a block stays where it is when the array is flattened.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxmpi._domains.specs import Shape, Spec
from jaxmpi._partition import runs as spans
from jaxmpi._partition.runs import Runs, Spans


class Ranks(NamedTuple):
  """One axis of a grid of ranks."""

  stride: int
  parts: int

  def place(self, rank: Any) -> Any:
    return rank // self.stride % self.parts

  def crosses(self, other: "Ranks") -> bool:
    """Whether the two can be axes of one grid."""
    low, high = sorted([self, other])
    return high.stride % (low.stride * low.parts) == 0


class Cut(NamedTuple):
  ranks: Ranks
  axis: int  # Of the array.
  runs: Runs  # Their owners are places along `ranks`.


@dataclasses.dataclass(frozen=True)
class Layout:
  """With no cuts, each rank has a whole array.

  That is a copy of one shared value, unless it `is_local`. A local value is one
  that a function of blocks captures from outside, or its derivative. Even its
  shape may differ by rank.
  """

  cuts: tuple[Cut, ...] = ()
  is_local: bool = False

  @classmethod
  def of(cls, cuts: Iterable[Cut]) -> "Layout":
    return cls(tuple(sorted(cuts, key=lambda cut: cut.ranks)))

  @classmethod
  def from_spec(cls, spec: Spec, axes: Shape) -> "Layout":
    return cls.of(
      Cut(
        Ranks(math.prod(spec.dims[i + 1 :]), len(counts)),
        axis,
        Runs(range(len(counts)), counts),
      )
      for i, (axis, counts) in enumerate(zip(axes, spec.counts, strict=True))
      if len(counts) > 1
    )

  def on(self, axis: int) -> list[Cut]:
    return [cut for cut in self.cuts if cut.axis == axis]

  def without(self, axes: Iterable[int]) -> "Layout":
    dropped = set(axes)
    return Layout.of(cut for cut in self.cuts if cut.axis not in dropped)

  def renumbered(self, axis: Callable[[int], int]) -> "Layout":
    cuts = tuple(cut._replace(axis=axis(cut.axis)) for cut in self.cuts)
    return Layout(cuts, self.is_local)

  def with_axis(self, new: int | None) -> "Layout":
    """That of an array with one more axis, if `new` says where."""
    return self if new is None else self.renumbered(lambda a: a + (a >= new))

  def with_runs(self, runs: Callable[[int, Runs], Runs]) -> "Layout":
    return Layout.of(c._replace(runs=runs(c.axis, c.runs)) for c in self.cuts)

  def has_room_for(self, ranks: Ranks) -> bool:
    return all(cut.ranks.crosses(ranks) for cut in self.cuts)

  def extended(self, cuts: Iterable[Cut]) -> "Layout":
    """Adds each of `cuts` that there is room for."""
    layout = self
    for cut in cuts:
      if layout.has_room_for(cut.ranks):
        layout = Layout.of([*layout.cuts, cut])
    return layout

  def replica(self, rank: Any) -> Any:
    """Ranks for which this is equal hold one whole array between them."""
    return rank - sum(c.ranks.place(rank) * c.ranks.stride for c in self.cuts)

  def box(self, shape: Shape, rank: int) -> list[Spans]:
    """The indices along each axis that `rank` holds."""
    return [
      _held(tuple(self.on(axis)), n, rank) for axis, n in enumerate(shape)
    ]

  def block_shape(self, shape: Shape, rank: int) -> Shape:
    if not self.cuts:
      return shape
    return tuple(map(spans.total, self.box(shape, rank)))


SHARED = Layout()
LOCAL = Layout(is_local=True)


@functools.lru_cache(maxsize=1024)
def _held(cuts: tuple[Cut, ...], length: int, rank: int) -> Spans:
  each = [cut.runs.spans(cut.ranks.place(rank)) for cut in cuts]
  return functools.reduce(spans.intersection, each or [np.array([[0, length]])])


def reshaped(cut: Cut, old: Shape, new: Shape) -> Cut | None:
  """The cut that gives each rank the same entries after a reshape, if any."""
  runs = cut.runs
  if len(runs.owners) == 1:
    axis = int(np.argmax(new)) if new else None
    return (
      None
      if axis is None
      else cut._replace(axis=axis, runs=runs.with_lengths([new[axis]]))
    )
  # In the flat array, the owners repeat with this period.
  flat = runs.with_lengths(runs.lengths * math.prod(old[cut.axis + 1 :]))
  for axis in range(len(new)):
    period, step = math.prod(new[axis:]), math.prod(new[axis + 1 :])
    if np.any(flat.stops % step):
      continue
    if period % flat.length == 0:
      found = flat.tiled(period // flat.length)
    elif flat.length % period == 0:
      found = flat.sliced(0, period)
      if len(found.owners) * (flat.length // period) > 2 * len(flat.owners):
        continue
      if found.tiled(flat.length // period) != flat:
        continue
    else:
      continue
    return Cut(cut.ranks, axis, found.with_lengths(found.lengths // step))
  return None
