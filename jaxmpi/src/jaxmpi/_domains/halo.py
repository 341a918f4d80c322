"""The exchange of ghost cells, as one call that works in place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxmpi._core.packing import Grouped, whole_bytes
from jaxmpi._core.primitive import Arrays, Chain, Operation, RowCounts
from jaxmpi._core.site import Contents
from jaxmpi._domains.specs import Shape
from jaxmpi._ops import reducers
from jaxmpi._ops.collective import Nothing
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Reducer

OPEN = -1  # In place of a neighbour.


class Axis(NamedTuple):
  """One axis of a grid, as a rank sees it."""

  width: int
  lower: int  # The neighbours' ranks.
  upper: int


class Leaf(NamedTuple):
  shape: Shape  # With the ghost cells.
  axes: Shape  # Those of the grid.


@dataclass(frozen=True)
class Halo(Operation):
  """Takes each leaf as an operand of its own, so that none is copied."""

  axes: tuple[Axis, ...]
  leaves: tuple[Leaf, ...]
  backward: bool = False
  in_place = True
  sends_flags = True

  @property
  def data_operands(self) -> int:
    return len(self.leaves)

  @property
  def data_results(self) -> int:
    return len(self.leaves)

  @property
  def plan(self) -> tuple[int, ...]:
    """For each axis that has a halo: its two neighbours, then `_faces`."""
    stages = [
      [axis.lower, axis.upper]
      + [n for leaf in self.leaves for n in self._faces(leaf, i)]
      for i, axis in enumerate(self.axes)
      if axis.width and (axis.lower, axis.upper) != (OPEN, OPEN)
    ]
    return tuple(itertools.chain(*stages[:: -1 if self.backward else 1]))

  def _faces(self, leaf: Leaf, stage: int) -> Iterator[int]:
    """The boxes of ghosts and edges along an axis, counted in elements.

    Yields the leaf's size, where the lower ghosts begin, how much later the
    lower edge and the upper edge begin, the length of a contiguous run, how
    many loops repeat that run, and each one's count and stride.
    """
    shape = leaf.shape
    strides = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    starts, counts = [0] * len(shape), list(shape)
    for i, (d, axis) in enumerate(zip(leaf.axes, self.axes, strict=True)):
      # A box takes in the ghosts that earlier stages have filled.
      starts[d] = axis.width * (i > stage or axis.lower == OPEN)
      counts[d] -= starts[d] + axis.width * (i > stage or axis.upper == OPEN)
    d, width = leaf.axes[stage], self.axes[stage].width
    starts[d], counts[d] = 0, width
    loops = [pair for pair in zip(counts, strides, strict=True) if pair[0] > 1]
    run = 1
    while loops and loops[-1][1] == run:
      run *= loops.pop()[0]
    loops = loops or [(1, 0)]
    yield math.prod(shape)
    yield int(np.dot(starts, strides))
    yield from (width * strides[d], (shape[d] - 2 * width) * strides[d])
    yield from (run, len(loops), *itertools.chain(*loops))

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def row_shapes(self, contents: Contents) -> Sequence[Shape | None]:
    return [leaf.shape for leaf in self.leaves]

  def agreed(self) -> dict[str, Any]:
    return {"width": tuple(axis.width for axis in self.axes)}

  def results(
    self, comm: Communicator, *operands: ShapedArray
  ) -> list[ShapedArray]:
    return [ShapedArray(x.shape, x.dtype) for x in operands]

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    dtype = cts[0].dtype
    wide = [ct.astype(reducers.wire_dtype(Reducer.SUM, dtype)) for ct in cts]
    adjoint = replace(self, backward=not self.backward)
    return [y.astype(dtype) for y in chain.bind(adjoint, *wide)]


def exchange(
  chain: Chain,
  tree: Grouped,
  leaf_axes: Sequence[Shape],
  axes: tuple[Axis, ...],
  text: str,
) -> list[Array]:
  """Fills the ghosts of `tree.arrays`, by one call for each dtype.

  Args:
    leaf_axes: the axes of the grid in each of them.
    text: describes the tree in the same way on all ranks.
  """
  arrays = list(tree.arrays)
  groups = {
    dtype: filled
    for dtype, group in tree.groups.items()
    if (filled := [i for i in group if arrays[i].size])
  }
  if not groups:
    chain.carrying(Contents(text))(Nothing(Halo(axes, ())), np.zeros(0, bool))
  for dtype, group in groups.items():
    op = Halo(axes, tuple(Leaf(arrays[i].shape, leaf_axes[i]) for i in group))
    rows = [arrays[i].reshape(1, -1).astype(whole_bytes(dtype)) for i in group]
    chain.carrying(Contents(text, dtype, tuple(row.size for row in rows)))
    for i, row in zip(group, chain.bind(op, *rows), strict=True):
      arrays[i] = row.astype(dtype).reshape(arrays[i].shape)
  return arrays
