"""An `alltoallv` in which each rank names only the few that it talks to."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmpi._core.primitive import Chain, Operation, RowCounts
from jaxmpi._runtime.communicators import Communicator


@dataclass(frozen=True)
class Neighbours(Operation):
  """Each field has a rank and then a number of rows, for each message.

  Ranks do not compare those, so the site's context must name what they follow
  from.
  """

  outgoing: tuple[int, ...]
  incoming: tuple[int, ...]

  @classmethod
  def from_counts(cls, sent: ArrayLike, received: ArrayLike) -> Self:
    def pairs(counts: np.ndarray) -> tuple[int, ...]:
      ranks = np.flatnonzero(counts)
      return tuple(np.stack([ranks, counts[ranks]], 1).ravel().tolist())

    return cls(pairs(np.asarray(sent)), pairs(np.asarray(received)))

  def reversed(self) -> Self:
    return type(self)(self.incoming, self.outgoing)

  def row_counts(self, comm: Communicator) -> RowCounts:
    return sum(self.outgoing[1::2]), sum(self.incoming[1::2])

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self.reversed(), ct)

  def agreed(self) -> dict[str, Any]:
    return {}
