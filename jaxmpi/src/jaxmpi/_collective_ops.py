"""The collectives: the rows that each gives and gets, and its adjoint."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from jaxmpi import _partials
from jaxmpi._communicator import Communicator
from jaxmpi._primitive import Arrays, Chain, Operation
from jaxmpi._reducer import Reducer

type Rows = tuple[int, int]


class Barrier(Operation):
  def rows(self, comm: Communicator) -> Rows:
    return 0, 0


@dataclass(frozen=True)
class Bcast(Operation):
  root: int
  in_place = True

  def rows(self, comm: Communicator) -> Rows:
    return int(comm.rank == self.root), 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, Reduce(Reducer.SUM, self.root), ct)


@dataclass(frozen=True)
class Gather(Operation):
  root: int

  def rows(self, comm: Communicator) -> Rows:
    return 1, comm.size * (comm.rank == self.root)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Scatter(self.root), ct)


@dataclass(frozen=True)
class Scatter(Operation):
  root: int

  def rows(self, comm: Communicator) -> Rows:
    return comm.size * (comm.rank == self.root), 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Gather(self.root), ct)


class Allgather(Operation):
  def rows(self, comm: Communicator) -> Rows:
    return 1, comm.size

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, ReduceScatter(Reducer.SUM), ct)


class Alltoall(Operation):
  def rows(self, comm: Communicator) -> Rows:
    return comm.size, comm.size

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)


@dataclass(frozen=True)
class Reduction(Operation):
  """Linear for SUM, whose adjoint a subclass states. Others reduce to SUM."""

  reducer: Reducer
  in_place = True

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Array]:
    (x,), (dx,) = operands, tangents
    y = primal(self, x)
    if self.reducer == Reducer.SUM:
      return [y], tangent(self, dx)
    return [y], self.nonlinear_tangent(primal, tangent, x, y, dx)

  def nonlinear_tangent(
    self, primal: Chain, tangent: Chain, x: Array, y: Array, dx: Array
  ) -> Array:
    """The sum over ranks of each one's partial derivative times its tangent."""
    x = x[None]  # All rows as one.
    if self.reducer == Reducer.PROD:
      partial = _partials.product_of_others(primal, x)
    else:
      everywhere = isinstance(self, Allreduce)
      y = y[None] if everywhere else primal(_Constant(self.reducer), x)
      attained = (primal(_partials.Copy(), x) == y).astype(x.dtype)
      partial = attained / primal(_Constant(Reducer.SUM), attained)
    return tangent(replace(self, reducer=Reducer.SUM), partial[0] * dx)

  def transpose(self, chain: Chain, ct: Array, *operands: Array) -> Arrays:
    if self.reducer != Reducer.SUM:
      expected = "SUM, the only reduction that is linear, to transpose"
      raise ValueError(chain.site.fault(expected, self.reducer.name))
    return [self.adjoint(chain, ct)]


class Allreduce(Reduction):
  def rows(self, comm: Communicator) -> Rows:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)


@dataclass(frozen=True)
class Reduce(Reduction):
  root: int

  def rows(self, comm: Communicator) -> Rows:
    return 1, int(comm.rank == self.root)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Bcast(self.root), ct)


class ReduceScatter(Reduction):
  in_place = False

  def rows(self, comm: Communicator) -> Rows:
    return comm.size, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Allgather(), ct)


class Scan(Reduction):
  def rows(self, comm: Communicator) -> Rows:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    # MPI has no scan from the last rank, and the total less a prefix would
    # lose small terms.
    return _partials.scan_by_shifts(chain, jnp.add, ct, -1)

  def nonlinear_tangent(
    self, primal: Chain, tangent: Chain, x: Array, y: Array, dx: Array
  ) -> Array:
    if self.reducer == Reducer.PROD:
      return _partials.running_product_tangent(primal, tangent, x, y, dx)
    return _partials.running_extremum_tangent(primal, tangent, x, y, dx)


class SumToShared(Allreduce):
  handler = "Allreduce"

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(FromShared(), ct)


class FromShared(Operation):
  handler = None

  def rows(self, comm: Communicator) -> Rows:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, SumToShared(Reducer.SUM), ct)


class _Constant(Allreduce):
  """An allreduce whose derivative no rank needs."""

  handler = "Allreduce"

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Array]:
    y = primal(self, *operands)
    return [y], jnp.zeros_like(y)


def summed(chain: Chain, op: Operation, ct: Array) -> Array:
  """Applies a sum to data that so far was only moved, so may be too narrow."""
  wide = ct.astype(Reducer.SUM.wire(ct.dtype))
  return chain(op, wide).astype(ct.dtype)
