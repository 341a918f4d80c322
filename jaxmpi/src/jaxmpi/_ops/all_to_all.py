"""Collectives in which every rank has something for every other."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run, without_result
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Chain, Operation, RowCounts, Token
from jaxmpi._core.site import call_site
from jaxmpi._ops import reducers
from jaxmpi._ops.collective import collective
from jaxmpi._ops.reduction import Reduction, reduction, summed
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Reducer


def allgather(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Stacks every rank's `x` on every rank.

  `x` has one shape on all ranks. The result has shape `(P, *x.shape)`, and its
  row `r` comes from rank `r`.

  Adjoint: `reduce_scatter` by SUM.
  """
  site = call_site("allgather", comm)
  return run(site, token, collective, x, op=Allgather(), stack=True)


class Allgather(Operation):
  symmetric = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, comm.size

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, ReduceScatter(Reducer.SUM), ct)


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
  operation = ReduceScatter(reducers.find(site, op))
  return run(site, token, reduction, x, op=operation, split=True)


class ReduceScatter(Reduction):
  in_place = False
  symmetric = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return comm.size, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Allgather(), ct)


def alltoall(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Sends row `r` of `x` to rank `r`.

  `x` and the result have one shape, `(P, ...)`, on all ranks. Row `r` of the
  result comes from rank `r`.

  Adjoint: `alltoall`.
  """
  site = call_site("alltoall", comm)
  return run(site, token, collective, x, op=Alltoall(), split=True, stack=True)


class Alltoall(Operation):
  symmetric = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return comm.size, comm.size

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)


def barrier(
  *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Token | None:
  """Holds back this rank's later calls until all ranks have reached it.

  Like any JAX call it may return to Python first: `jax.effects_barrier()`
  waits for it.

  Adjoint: nothing.
  """
  return without_result(run(call_site("barrier", comm), token, _barrier))


def _barrier(chain: Chain) -> None:
  chain(Barrier(), jnp.zeros(0, bool))


class Barrier(Operation):
  symmetric = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 0, 0
