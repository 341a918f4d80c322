"""The inclusive scan across ranks."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Chain, RowCounts, Token
from jaxmpi._core.site import call_site
from jaxmpi._ops import partials, reducers
from jaxmpi._ops.reduction import Reduction, reduction
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Reducer


def scan(
  x: PyTree,
  op: MPI.Op = MPI.SUM,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Gives rank `r` the reduction of the `x` of ranks 0 to `r`, inclusive.

  `x` and the result have one shape on all ranks.

  Adjoint, for SUM: a scan from the last rank.
  """
  site = call_site("scan", comm)
  return run(site, token, reduction, x, op=Scan(reducers.find(site, op)))


class Scan(Reduction):
  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    # MPI has no scan from the last rank, and the total less a prefix would
    # lose small terms.
    return partials.scan_by_shifts(chain, jnp.add, ct, -1)

  def nonlinear_tangent(
    self, primal: Chain, tangent: Chain, x: Array, y: Array, dx: Array
  ) -> Array:
    if self.reducer == Reducer.PROD:
      return partials.running_product_tangent(primal, tangent, x, y, dx)
    return partials.running_extremum_tangent(primal, tangent, x, y, dx)
