"""Collectives whose blocks differ in length along axis 0.

Counts are static, one for each rank, and may be zero. They count rows, so the
other axes and the dtype are the same on all ranks.
"""

from collections.abc import Iterable
from typing import Any

import jax
from mpi4py import MPI

from jaxmpi import _uneven_ops as ops
from jaxmpi._dispatch import run
from jaxmpi._packing import Packed, PyTree
from jaxmpi._primitive import Chain, Operation, Token
from jaxmpi._site import Site, call_site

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
  op = ops.Allgatherv(_counts(site, "counts", counts))
  return run(site, token, _uneven, (op, op.counts[site.comm.rank]), x)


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
  op = ops.Gatherv(site.root(root), _counts(site, "counts", counts))
  return run(site, token, _uneven, (op, op.counts[site.comm.rank]), x)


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
  op = ops.Scatterv(site.root(root), _counts(site, "counts", counts))
  return run(site, token, _uneven, (op, max(op.rows(site.comm))), x)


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
  sent = _counts(site, "sendcounts", sendcounts)
  received = _counts(site, "recvcounts", recvcounts)
  if sent[rank := site.comm.rank] != received[rank]:
    expected = f"sendcounts[{rank}] and recvcounts[{rank}] to be equal"
    raise ValueError(site.fault(expected, f"{sent[rank]} and {received[rank]}"))
  op = ops.Alltoallv(sent, received)
  return run(site, token, _uneven, (op, sum(sent)), x)


def _counts(site: Site, what: str, value: Any) -> ops.Counts:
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


def _uneven(chain: Chain, op: Operation, rows: int, x: PyTree) -> PyTree:
  chain.site.check_rows(x, rows, "as the counts say")
  chain.site = chain.site.carrying(x, rows=True)
  gives, gets = op.rows(chain.comm)
  packed = Packed(x, rows)
  results = [chain(op, buffer[:gives]) for buffer in packed.buffers]
  if isinstance(op, ops.Gatherv) and chain.comm.rank != op.root:
    return x
  return packed.unpack(results, gets)
