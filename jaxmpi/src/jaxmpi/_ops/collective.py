"""Applies an even collective to a pytree."""

from collections.abc import Callable

import numpy as np

from jaxmpi._core.packing import Packed, PyTree, whole_bytes
from jaxmpi._core.primitive import Chain, Operation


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
  chain.site = chain.site.carrying(x, split=split)
  gives, gets = op.row_counts(chain.comm)
  packed = Packed(x, size if split else None, wire)
  results = []
  for buffer, shape in zip(packed.buffers, packed.row_shapes, strict=True):
    chain.site = chain.site._replace(row_shape=shape)
    results.append(chain(op, buffer[:gives]))
  return packed.unpack(results, size if stack else None) if gets else x
