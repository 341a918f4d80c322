"""An all-to-all exchange of parts of a block. It is never differentiated."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmpi._core.primitive import Operation, RowCounts
from jaxmpi._runtime.communicators import Communicator


def plan(
  shape: Sequence[int], boxes: Mapping[int, Sequence[np.ndarray]]
) -> tuple[int, ...]:
  """The number of axes and their lengths, and then each rank with its box.

  For each axis, a box has a number of spans, and each one's start and stop.
  """
  numbers = [len(shape), *shape]
  for rank, box in boxes.items():
    each = ([len(spans), *spans.ravel().tolist()] for spans in box)
    numbers += [rank, *itertools.chain(*each)]
  return tuple(numbers)


@dataclass(frozen=True)
class AlltoallBoxes(Operation):
  """A row is an entry of a block. It may meet `Neighbours` on another rank."""

  outgoing: tuple[int, ...]  # Each is a `plan`.
  incoming: tuple[int, ...]

  def row_counts(self, comm: Communicator) -> RowCounts:
    size = lambda plan: math.prod(plan[1 : 1 + plan[0]])
    return size(self.outgoing), size(self.incoming)

  def agreed(self) -> dict[str, Any]:
    return {}
