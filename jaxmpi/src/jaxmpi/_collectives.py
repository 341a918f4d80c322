"""Collectives that only move data. They take every dtype, and PRNG keys."""

from typing import Any

import jax.numpy as jnp
from mpi4py import MPI

from jaxmpi import _collective_ops as ops
from jaxmpi._dispatch import collective, run, without_result
from jaxmpi._packing import PyTree
from jaxmpi._primitive import Chain, Token
from jaxmpi._site import call_site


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
  op = ops.Bcast(site.root(root))
  return run(site, token, collective, (op, False, False), x)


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
  op = ops.Gather(site.root(root))
  return run(site, token, collective, (op, False, True), x)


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
  op = ops.Scatter(site.root(root))
  return run(site, token, collective, (op, site.comm.rank == op.root, False), x)


def allgather(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Stacks every rank's `x` on every rank.

  `x` has one shape on all ranks. The result has shape `(P, *x.shape)`, and its
  row `r` comes from rank `r`.

  Adjoint: `reduce_scatter` by SUM.
  """
  site = call_site("allgather", comm)
  return run(site, token, collective, (ops.Allgather(), False, True), x)


def alltoall(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Sends row `r` of `x` to rank `r`.

  `x` and the result have one shape, `(P, ...)`, on all ranks. Row `r` of the
  result comes from rank `r`.

  Adjoint: `alltoall`.
  """
  site = call_site("alltoall", comm)
  return run(site, token, collective, (ops.Alltoall(), True, True), x)


def barrier(
  *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Token | None:
  """Holds back this rank's later calls until all ranks have reached it.

  Like any JAX call it may return to Python first: `jax.effects_barrier()`
  waits for it.

  Adjoint: nothing.
  """
  return without_result(run(call_site("barrier", comm), token, _barrier, ()))


def _barrier(chain: Chain) -> None:
  chain(ops.Barrier(), jnp.zeros(0, bool))
