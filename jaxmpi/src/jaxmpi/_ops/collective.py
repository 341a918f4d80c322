"""Applies a collective to a pytree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmpi._core.packing import Packed, PyTree, whole_bytes
from jaxmpi._core.primitive import Chain, Operation, RowCounts
from jaxmpi._core.site import Contents
from jaxmpi._runtime.communicators import Communicator


def collective(
  chain: Chain,
  x: PyTree,
  op: Operation,
  *,
  split: bool = False,
  stack: bool = False,
  wire: Callable[[np.dtype], np.dtype] = whole_bytes,
) -> PyTree:
  """Makes one call of `op` for each dtype. A rank that gets no rows gets `x`.

  Args:
    split: whether the leaves of `x` have a row for each rank.
    stack: whether those of the result do.
    wire: gives the dtype in which a dtype travels.
  """
  size = chain.comm.size
  if split:
    chain.site.check_rows(x, size, "a row for each rank")
  packed = Packed(x, size if split else None, wire)
  results = for_each_dtype(chain, packed, op)
  gets = op.row_counts(chain.comm)[1]
  return packed.unpack(results, size if stack else None) if gets else x


def for_each_dtype(chain: Chain, packed: Packed, op: Operation) -> list[Array]:
  if not packed.buffers and op.handler is not None:
    chain.carrying(Contents(packed.text))(Nothing(op), jnp.zeros(0, bool))
  gives = op.row_counts(chain.comm)[0]
  return [
    chain.carrying(contents)(op, buffer[:gives])
    for buffer, contents in packed.parts()
  ]


@dataclass(frozen=True)
class Nothing(Operation):
  """Stands for a collective of an empty pytree, so that ranks compare it."""

  op: Operation
  symmetric = True

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 0, 0

  def agreed(self) -> dict[str, Any] | None:
    return self.op.agreed()
