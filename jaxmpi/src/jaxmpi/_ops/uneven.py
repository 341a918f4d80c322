"""Collectives whose blocks differ in length along axis 0.

Counts are static, one for each rank, and may be zero. They count rows, so the
other axes and the dtype are the same on all ranks.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import Packed, PyTree
from jaxmpi._core.primitive import Chain, Operation, RowCounts, Token
from jaxmpi._core.site import Site, call_site
from jaxmpi._ops.collective import for_each_dtype
from jaxmpi._ops.reduction import summed
from jaxmpi._runtime.communicators import Communicator

type Counts = tuple[int, ...]

_MAX_ROWS = 2**31 - 1  # MPI gives the place of a block as an int.


def allgatherv(
  x: PyTree,
  counts: Iterable[int],
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Joins every rank's `x` along axis 0, on every rank.

  `x` has `counts[rank]` rows, and the result has `sum(counts)`.

  Adjoint: an uneven `reduce_scatter` by SUM.
  """
  site = call_site("allgatherv", comm)
  op = Allgatherv(static_counts(site, "counts", counts))
  return run(
    site, token, move_rows, x, op=op, row_count=op.counts[site.comm.rank]
  )


@dataclass(frozen=True)
class Allgatherv(Operation):
  counts: Counts

  def row_counts(self, comm: Communicator) -> RowCounts:
    return self.counts[comm.rank], sum(self.counts)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, SumScatterv(self.counts), ct)


@dataclass(frozen=True)
class SumScatterv(Operation):
  counts: Counts

  def row_counts(self, comm: Communicator) -> RowCounts:
    return sum(self.counts), self.counts[comm.rank]

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Allgatherv(self.counts), ct)


def gatherv(
  x: PyTree,
  counts: Iterable[int],
  root: int,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Joins every rank's `x` along axis 0, on the root.

  `x` has `counts[rank]` rows. The root gets `sum(counts)` rows, and other ranks
  get their own `x`.

  Adjoint: `scatterv`.
  """
  site = call_site("gatherv", comm)
  op = Gatherv(site.root(root), static_counts(site, "counts", counts))
  return run(
    site, token, move_rows, x, op=op, row_count=op.counts[site.comm.rank]
  )


@dataclass(frozen=True)
class Gatherv(Operation):
  root: int
  counts: Counts

  def row_counts(self, comm: Communicator) -> RowCounts:
    return self.counts[comm.rank], sum(self.counts) * (comm.rank == self.root)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Scatterv(self.root, self.counts), ct)


def scatterv(
  x: PyTree,
  counts: Iterable[int],
  root: int,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Cuts the root's `x` along axis 0, and gives rank `r` block `r`.

  On the root, `x` has `sum(counts)` rows. Elsewhere it has `counts[rank]`, as
  the result does, and only gives the shape and dtype.

  Adjoint: `gatherv`.
  """
  site = call_site("scatterv", comm)
  op = Scatterv(site.root(root), static_counts(site, "counts", counts))
  return run(
    site, token, move_rows, x, op=op, row_count=max(op.row_counts(site.comm))
  )


@dataclass(frozen=True)
class Scatterv(Operation):
  root: int
  counts: Counts

  def row_counts(self, comm: Communicator) -> RowCounts:
    return sum(self.counts) * (comm.rank == self.root), self.counts[comm.rank]

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Gatherv(self.root, self.counts), ct)


def alltoallv(
  x: PyTree,
  sendcounts: Iterable[int],
  recvcounts: Iterable[int],
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Cuts `x` along axis 0, and sends block `r` to rank `r`.

  That block has `sendcounts[r]` rows. Block `r` of the result comes from rank
  `r`, which must send `recvcounts[r]` rows.

  Adjoint: `alltoallv`, with the counts swapped.
  """
  site = call_site("alltoallv", comm)
  sent = static_counts(site, "sendcounts", sendcounts)
  received = static_counts(site, "recvcounts", recvcounts)
  if sent[rank := site.comm.rank] != received[rank]:
    expected = f"sendcounts[{rank}] and recvcounts[{rank}] to be equal"
    raise ValueError(site.fault(expected, f"{sent[rank]} and {received[rank]}"))
  op = Alltoallv(sent, received)
  return run(site, token, move_rows, x, op=op, row_count=sum(sent))


@dataclass(frozen=True)
class Alltoallv(Operation):
  sendcounts: Counts
  recvcounts: Counts

  def row_counts(self, comm: Communicator) -> RowCounts:
    return sum(self.sendcounts), sum(self.recvcounts)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    back = Alltoallv(sendcounts=self.recvcounts, recvcounts=self.sendcounts)
    return chain(back, ct)

  def agreed(self) -> dict[str, Any]:
    return {}  # The counts differ by rank, so the handler compares them.


def static_counts(site: Site, what: str, value: Any) -> Counts:
  expected = f"{site.comm.size} {what}, one for each rank"
  if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
    value = value.tolist()  # Under jit, its elements would be traced.
  try:
    items = list(value)
  except TypeError:
    raise TypeError(site.fault(expected, repr(value))) from None
  counts = tuple(site.integer(f"element of {what}", item) for item in items)
  if len(counts) != site.comm.size:
    raise ValueError(site.fault(expected, len(counts)))
  if min(counts) < 0:
    raise ValueError(site.fault(f"{what} of 0 or more", min(counts)))
  if sum(counts) > _MAX_ROWS:
    expected = f"{what} that add up to at most {_MAX_ROWS}"
    advice = "Reshape x to have fewer and longer rows."
    raise ValueError(site.fault(expected, sum(counts), advice))
  return counts


def move_rows(chain: Chain, x: PyTree, op: Operation, row_count: int) -> PyTree:
  chain.site.check_rows(x, row_count, "as the counts say")
  packed = Packed(x, row_count)
  results = for_each_dtype(chain, packed, op)
  if isinstance(op, Gatherv) and chain.comm.rank != op.root:
    return x
  return packed.unpack(results, op.row_counts(chain.comm)[1])
