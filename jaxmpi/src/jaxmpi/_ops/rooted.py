"""Collectives with a root: `bcast` and `reduce`, `gather` and `scatter`."""

from dataclasses import dataclass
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


def bcast(
  x: PyTree,
  root: int,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Gives every rank the root's `x`.

  `x` and the result have one shape on all ranks. Off the root, `x` only gives
  the shape and dtype.

  Adjoint: `reduce` by SUM.
  """
  site = call_site("bcast", comm)
  op = Bcast(site.root(root))
  return run(site, token, collective, x, op=op)


@dataclass(frozen=True)
class Bcast(Operation):
  root: int
  in_place = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return int(comm.rank == self.root), 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, Reduce(Reducer.SUM, self.root), ct)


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
  operation = Reduce(reducers.find(site, op), site.root(root))
  return run(site, token, reduction, x, op=operation)


@dataclass(frozen=True)
class Reduce(Reduction):
  root: int

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, int(comm.rank == self.root)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Bcast(self.root), ct)


def gather(
  x: PyTree,
  root: int,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Stacks every rank's `x` on the root.

  `x` has one shape on all ranks. The root gets `(P, *x.shape)`, whose row `r`
  comes from rank `r`. Other ranks get their own `x`.

  Adjoint: `scatter`.
  """
  site = call_site("gather", comm)
  op = Gather(site.root(root))
  return run(site, token, collective, x, op=op, stack=True)


@dataclass(frozen=True)
class Gather(Operation):
  root: int

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, comm.size * (comm.rank == self.root)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Scatter(self.root), ct)


def scatter(
  x: PyTree,
  root: int,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Gives rank `r` row `r` of the root's `x`.

  On the root, `x` has shape `(P, *shape)`. Elsewhere it has `shape`, and only
  gives that and the dtype. The result has `shape` on all ranks.

  Adjoint: `gather`.
  """
  site = call_site("scatter", comm)
  op = Scatter(site.root(root))
  return run(site, token, collective, x, op=op, split=site.comm.rank == op.root)


@dataclass(frozen=True)
class Scatter(Operation):
  root: int

  def row_counts(self, comm: Communicator) -> RowCounts:
    return comm.size * (comm.rank == self.root), 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Gather(self.root), ct)
