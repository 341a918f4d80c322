"""`allreduce`, which is its own adjoint."""

from typing import Any

from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Chain, RowCounts, Token
from jaxmpi._core.site import call_site
from jaxmpi._ops import reducers
from jaxmpi._ops.reduction import Reduction, reduction
from jaxmpi._runtime.communicators import Communicator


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
  symmetric = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)
