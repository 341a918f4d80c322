"""Sends rows to ranks that the data chooses, as for particles."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import Packed, PyTree
from jaxmpi._core.primitive import Arrays, Chain, Operation, RowCounts, Token
from jaxmpi._core.site import Contents, call_site
from jaxmpi._runtime.communicators import Communicator

_INT32 = np.iinfo(np.int32)


def route(
  x: PyTree,
  dest: ArrayLike,
  *,
  capacity: int,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Sends row `i` of `x` to rank `dest[i]`, and returns `(rows, count)`.

  `dest` may be traced, and `MPI.PROC_NULL` drops a row. `rows` has `capacity`
  rows: `count` real ones, by source rank and then in order, and then zeros.
  Only real rows travel. If more than `capacity` arrive, the job ends, and says
  how many did. Ranks may differ in their capacities and numbers of rows.

  Adjoint: sends each row back.
  """
  site = call_site("route", comm)
  capacity = site.integer("capacity", capacity)
  if not 0 <= capacity <= _INT32.max:
    raise ValueError(site.fault(f"a capacity from 0 to {_INT32.max}", capacity))
  if isinstance(dest, list | tuple):
    dest = jnp.asarray(dest, None if dest else int)
  return run(site, token, _route, x, dest, capacity=capacity)


def _route(
  chain: Chain, x: PyTree, dest: Array, capacity: int
) -> tuple[PyTree, Array]:
  site = chain.site
  if not (isinstance(dest, Array) and jnp.issubdtype(dest.dtype, jnp.integer)):
    found = getattr(dest, "dtype", type(dest).__name__)
    raise TypeError(site.fault("an array of integers as dest", found))
  if dest.ndim != 1:
    raise ValueError(site.fault("dest to have one axis", f"shape {dest.shape}"))
  site.check_rows(x, len(dest), "a row for each dest")
  own = jnp.iinfo(dest.dtype)  # A wide one must not wrap around to a rank.
  dest = jnp.clip(dest, max(own.min, _INT32.min), min(own.max, _INT32.max))
  dest = dest.astype(np.int32)[:, None]

  packed = Packed(x, len(dest))
  chain.carrying(Contents(packed.text))
  coming = chain(CountRoutes(len(dest), capacity), dest)
  op = Route(len(dest), capacity)
  results = [
    chain.carrying(contents)(op, rows, dest, coming)
    for rows, contents in packed.parts()
  ]
  return packed.unpack(results, capacity), coming.sum(dtype=np.int32)


@dataclass(frozen=True)
class CountRoutes(Operation):
  """From the ranks to which rows go, gives how many come from each."""

  rows: int
  capacity: int

  def row_counts(self, comm: Communicator) -> RowCounts:
    return self.rows, comm.size

  def agreed(self) -> dict[str, Any]:
    return {}


@dataclass(frozen=True)
class Route(Operation):
  """Takes the rows, then the operand and the result of `CountRoutes`."""

  rows: int
  capacity: int
  backward: bool = False
  index_operands = 2
  sends_flags = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    counts = self.rows, self.capacity
    return counts[::-1] if self.backward else counts

  def agreed(self) -> dict[str, Any]:
    return {"back": True} if self.backward else {}

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    results = primal.bind(self, *operands)
    return results, tangent.bind(self, *tangents, *operands[1:])

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    adjoint = replace(self, backward=not self.backward)
    return chain.bind(adjoint, *cts, *operands[1:])
