"""`allreduce`, its own adjoint, and the pair that marks shared values."""

from typing import Any

from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Chain, Operation, RowCounts, Token
from jaxmpi._core.site import call_site
from jaxmpi._ops import reducers
from jaxmpi._ops.collective import collective
from jaxmpi._ops.reduction import Reduction, reduction, summed
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Reducer


def allreduce(
  x: PyTree,
  op: MPI.Op = MPI.SUM,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Gives every rank the reduction of all ranks' `x`.

  `x` and the result have one shape on all ranks.

  Adjoint, for SUM: `allreduce`. A loss that is the same on all ranks therefore
  counts `P` times; `sum_to_shared` counts it once.
  """
  site = call_site("allreduce", comm)
  operation = Allreduce(reducers.find(site, op))
  return run(site, token, reduction, x, op=operation)


class Allreduce(Reduction):
  everywhere = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)


def sum_to_shared(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Sums all ranks' `x` into one shared value, of which each rank has a copy.

  `x` and the result have one shape on all ranks. As a loss, the result counts
  once. It must pass through `from_shared` before it meets local data.

  Adjoint: `from_shared`, which sends nothing.
  """
  site = call_site("sum_to_shared", comm)
  return run(site, token, reduction, x, op=SumToShared(Reducer.SUM))


class SumToShared(Allreduce):
  handler = "Allreduce"

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(FromShared(), ct)


def from_shared(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Returns `x`, a value that all ranks share, ready to meet local data.

  `x` has one shape and one value on all ranks, as a model's weights do. Nothing
  is sent until the backward pass, which sums its gradient over ranks.

  Adjoint: `sum_to_shared`.
  """
  site = call_site("from_shared", comm)
  return run(site, token, collective, x, op=FromShared())


class FromShared(Operation):
  handler = None

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, SumToShared(Reducer.SUM), ct)
