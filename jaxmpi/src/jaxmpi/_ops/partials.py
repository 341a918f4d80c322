"""What the derivatives of scans and products need, and MPI lacks.

Each takes O(log P) messages the size of the operand. None divides by the data,
so a zero factor is safe at every order of differentiation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxmpi._core.primitive import Arrays, Chain, Operation, RowCounts
from jaxmpi._runtime.communicators import Communicator


@dataclass(frozen=True)
class Shift(Operation):
  """Rank `r` gets the row of rank `r - by`, or zeros if there is none."""

  by: int

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Shift(-self.by), ct)

  def arrives(self, comm: Communicator) -> bool:
    return 0 <= comm.rank - self.by < comm.size


class Constant(Operation):
  """Maps one row to one, whose derivative no rank needs."""

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    y = primal(self, *operands)
    return [y], [jnp.zeros_like(y)]


class Copy(Constant):
  """The very bits that a call was given, to compare with its result.

  XLA and `jax.checkpoint` may compute an operand twice, and round it two ways.
  """

  symmetric = True

  def agreed(self) -> None:
    return None


def _doubling(comm: Communicator, direction: int) -> Iterator[Shift]:
  return (Shift(direction << i) for i in range((comm.size - 1).bit_length()))


def _shift(chain: Chain, by: int, x: Array, fill: float) -> Array:
  shifted = chain(Shift(by), x)
  return shifted if Shift(by).arrives(chain.comm) else jnp.full_like(x, fill)


def scan_by_shifts(
  chain: Chain,
  combine: Callable[[Array, Array], Array],
  x: Array,
  direction: int,
) -> Array:
  """The inclusive scan up the ranks, or down them if `direction` is -1."""
  for shift in _doubling(chain.comm, direction):
    shifted = chain(shift, x)
    if shift.arrives(chain.comm):
      x = combine(x, shifted)
  return x


def product_of_others(chain: Chain, x: Array) -> Array:
  below, above = (
    _shift(chain, way, scan_by_shifts(chain, jnp.multiply, x, way), 1)
    for way in (1, -1)
  )
  return below * above


def _recurrence(primal: Chain, chain: Chain, a: Array, b: Array) -> Array:
  """Solves s[r] = a[r] * s[r - 1] + b[r]. Messages of `b` go on `chain`."""
  for shift in _doubling(primal.comm, 1):
    a_below, b_below = primal(shift, a), chain(shift, b)
    if shift.arrives(primal.comm):
      a, b = a * a_below, b + a * b_below
  return b


def running_product_tangent(
  primal: Chain, tangent: Chain, x: Array, y: Array, dx: Array
) -> Array:
  return _recurrence(primal, tangent, x, _shift(primal, 1, y, 1) * dx)


def running_extremum_tangent(
  primal: Chain, tangent: Chain, x: Array, y: Array, dx: Array
) -> Array:
  """The mean tangent of the ranks so far that attain the extremum."""
  unchanged = (_shift(primal, 1, y, jnp.nan) == y).astype(x.dtype)
  attained = (primal(Copy(), x) == y).astype(x.dtype)
  ties = _recurrence(primal, primal, unchanged, attained)
  return _recurrence(primal, tangent, unchanged, attained * dx) / ties
