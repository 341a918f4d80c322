"""Collectives that combine data, element by element.

`op` is one of mpi4py's. SUM, PROD, MAX and MIN are differentiable. Ties in MAX
and MIN share the derivative equally, and a NaN on any rank gives NaN.
"""

from typing import Any

from mpi4py import MPI

from jaxmpi import _collective_ops as ops
from jaxmpi._dispatch import collective, run
from jaxmpi._packing import PyTree
from jaxmpi._primitive import Chain, Token
from jaxmpi._reducer import Reducer, find_reducer
from jaxmpi._site import call_site


def reduction(chain: Chain, op: ops.Reduction, x: PyTree) -> PyTree:
  op.reducer.check(chain.site, x)
  split = isinstance(op, ops.ReduceScatter)
  return collective(chain, op, split, False, x, op.reducer.wire)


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
  operation = ops.Allreduce(find_reducer(site, op))
  return run(site, token, reduction, (operation,), x)


def reduce(
  x: PyTree,
  op: MPI.Op,
  root: int,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Gives the root the reduction of all ranks' `x`.

  `x` and the result have one shape on all ranks. Other ranks get their own `x`.

  Adjoint, for SUM: `bcast`.
  """
  site = call_site("reduce", comm)
  operation = ops.Reduce(find_reducer(site, op), site.root(root))
  return run(site, token, reduction, (operation,), x)


def reduce_scatter(
  x: PyTree,
  op: MPI.Op = MPI.SUM,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Gives rank `r` row `r` of the reduction of all ranks' `x`.

  `x` has shape `(P, *shape)` and the result has `shape`, on all ranks.

  Adjoint, for SUM: `allgather`.
  """
  site = call_site("reduce_scatter", comm)
  operation = ops.ReduceScatter(find_reducer(site, op))
  return run(site, token, reduction, (operation,), x)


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
  return run(site, token, reduction, (ops.Scan(find_reducer(site, op)),), x)


def sum_to_shared(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Sums all ranks' `x` into one shared value, of which each rank has a copy.

  `x` and the result have one shape on all ranks. As a loss, the result counts
  once. It must pass through `from_shared` before it meets local data.

  Adjoint: `from_shared`, which sends nothing.
  """
  site = call_site("sum_to_shared", comm)
  return run(site, token, reduction, (ops.SumToShared(Reducer.SUM),), x)


def from_shared(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Returns `x`, a value that all ranks share, ready to meet local data.

  `x` has one shape and one value on all ranks, as a model's weights do. Nothing
  is sent until the backward pass, which sums its gradient over ranks.

  Adjoint: `sum_to_shared`.
  """
  site = call_site("from_shared", comm)
  return run(site, token, collective, (ops.FromShared(), False, False), x)
