"""The operands and results of a call that come after its operation's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray

from jaxmpi._core.site import Site


class Extras(NamedTuple):
  # It takes the number of the collective whose derivative it is. Ranks compare
  # that, so they cannot run the derivatives of two calls in different orders.
  follows: bool = False
  numbered: bool = False  # It returns its own number.
  # It takes a flag for each leaf, false for a cotangent that is a symbolic
  # zero. It returns whether any sender's flag was true.
  marked: bool = False
  # It is a replay whose results are saved as well. See _transforms/checkpoint.
  idle_replay: bool = False

  def __repr__(self) -> str:
    return "+".join(k for k, v in self._asdict().items() if v) or "none"

  def operands[T](self, operands: Sequence[T]) -> tuple[list[T], Any, Any]:
    """The operation's own, then the number and the flags, or None."""
    return _split(operands, self.follows, self.marked)

  def results[T](self, results: Sequence[T]) -> tuple[list[T], Any, Any]:
    return _split(results, self.numbered, self.marked)

  def result_avals(self, site: Site) -> list[ShapedArray]:
    number = ShapedArray((), np.dtype(np.uint32))
    flags = ShapedArray(site.contents.flags_shape, np.dtype(bool))
    return [number] * self.numbered + [flags] * self.marked


def _split[T](
  values: Sequence[T], number: bool, flags: bool
) -> tuple[list[T], Any, Any]:
  own = list(values)
  last = own.pop() if flags else None
  return own, own.pop() if number else None, last
