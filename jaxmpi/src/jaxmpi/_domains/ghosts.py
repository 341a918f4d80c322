"""A plan by which ranks read rows that others own, as on a mesh."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI
from numpy.typing import ArrayLike

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Chain, Token
from jaxmpi._core.site import Site, call_site
from jaxmpi._domains.directory import Integers, Post, find_owners
from jaxmpi._domains.together import together
from jaxmpi._ops import reducers
from jaxmpi._ops.neighbours import Neighbours
from jaxmpi._ops.uneven import move_rows
from jaxmpi._runtime import communicators
from jaxmpi._runtime.wire import Reducer

_MAX_IDS = 2**31 - 1  # Rows are numbered in 32 bits.
_IN_BOUNDS = "promise_in_bounds"


class Ghosts:
  """A plan that brings each rank the rows that it needs from their owners.

  Making one is collective. After that, a rank talks only to its neighbours.

  Args:
    owned: the global ids of this rank's rows, in their order. Ids are any
      integers, and each has one owner.
    needed: the ids that this rank reads. It may be empty, repeat ids, and name
      the rank's own.
    comm: the ranks that own the ids.
  """

  def __init__(
    self,
    owned: ArrayLike,
    needed: ArrayLike,
    *,
    comm: MPI.Intracomm | None = None,
  ) -> None:
    site = call_site("Ghosts", comm, outlives_call=True)
    self._comm = comm
    comm = communicators.or_default(comm)
    with together(comm):
      owned, needed = _ids(site, "owned", owned), _ids(site, "needed", needed)
    distinct, repeats = np.unique(needed, return_inverse=True)
    owners = find_owners(site, comm, owned, distinct)
    requests = Post(comm, owners.ranks)
    given = requests.there(owners.rows)
    arrival = np.empty_like(requests.order)
    arrival[requests.order] = np.arange(len(arrival))

    self._owned = len(owned)
    self._op = Neighbours.from_counts(requests.received, requests.sent)
    with jax.ensure_compile_time_eval():
      # The rows that we send, and where each needed one lies in what we get.
      self._indices = [
        _index(given, len(owned)),
        _index(arrival[repeats], len(arrival)),
      ]
    self._context = f"by plan {_digest(comm, owned, needed):016x}"

  def gather(self, x: PyTree, *, token: Token | None = None) -> Any:
    """From a row of `x` for each owned id, gives a row for each needed id.

    Adjoint: `scatter_add`.
    """
    static = {"op": self._op, "owned": self._owned}
    return run(
      self._site("gather"), token, _gather, x, *self._indices, **static
    )

  def scatter_add(self, y: PyTree, *, token: Token | None = None) -> Any:
    """From a row of `y` for each needed id, gives each owned id their sum.

    Adjoint: `gather`.
    """
    site = self._site("scatter_add")
    static = {"op": self._op, "owned": self._owned}
    return run(site, token, _scatter_add, y, *self._indices, **static)

  def _site(self, method: str) -> Site:
    site = call_site(f"Ghosts.{method}", self._comm)
    return site._replace(context=self._context)


def _ids(site: Site, what: str, value: Any) -> Integers:
  if isinstance(value, jax.core.Tracer):
    advice = "Make the plan outside jit, or use jaxmpi.route."
    raise TypeError(site.fault(f"static ids as {what}", "traced ones", advice))
  ids = np.asarray(value)
  if ids.size and not np.issubdtype(ids.dtype, np.integer):
    raise TypeError(site.fault(f"integers as {what}", ids.dtype))
  if ids.ndim != 1 or ids.size > _MAX_IDS:
    expected = f"{what} to have one axis, of at most {_MAX_IDS} ids"
    raise ValueError(site.fault(expected, f"shape {ids.shape}"))
  return np.ascontiguousarray(ids, np.int64)


def _index(rows: Integers, length: int) -> Array | None:
  """None if it would take all rows in their order."""
  if np.array_equal(rows, np.arange(length)):
    return None
  return jnp.asarray(rows.astype(np.int32))


def _digest(comm: MPI.Intracomm, owned: Integers, needed: Integers) -> int:
  """A name for the plan that all ranks share, so that the checks compare it."""
  mine = hashlib.sha256(f"{comm.rank} {len(owned)}".encode())
  mine.update(owned.data)
  mine.update(needed.data)
  total = np.frombuffer(mine.digest()[:8], np.uint64).copy()
  comm.Allreduce(MPI.IN_PLACE, total, MPI.BXOR)
  return int(total[0])


def _take(tree: PyTree, rows: Array | None) -> PyTree:
  if rows is None:
    return tree
  options: Any = {"mode": _IN_BOUNDS, "wrap_negative_indices": False}
  return jax.tree.map(lambda x: x.at[rows].get(**options), tree)


def _add(tree: PyTree, rows: Array | None, length: int) -> PyTree:
  def add(y: Array) -> Array:
    zeros = jnp.zeros((length, *y.shape[1:]), y.dtype)
    return zeros.at[rows].add(y, mode=_IN_BOUNDS, wrap_negative_indices=False)

  return tree if rows is None else jax.tree.map(add, tree)


def _gather(
  chain: Chain,
  x: PyTree,
  given: Array | None,
  places: Array | None,
  op: Neighbours,
  owned: int,
) -> PyTree:
  chain.site.check_rows(x, owned, "a row for each owned id")
  sent = op.row_counts(chain.comm)[0]
  return _take(move_rows(chain, _take(x, given), op, sent), places)


def _scatter_add(
  chain: Chain,
  y: PyTree,
  given: Array | None,
  places: Array | None,
  op: Neighbours,
  owned: int,
) -> PyTree:
  distinct = op.row_counts(chain.comm)[1]
  needed = distinct if places is None else len(places)
  chain.site.check_rows(y, needed, "a row for each needed id")
  reducers.check_dtypes(chain.site, Reducer.SUM, y)
  sums = move_rows(chain, _add(y, places, distinct), op.reversed(), distinct)
  return _add(sums, given, owned)
