"""Reads entries by index: `gather` and `dynamic_slice`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, dtypes, lax
from jax.extend.core import JaxprEqn

from jaxmpi._partition.labels import (
  Arrays,
  Labels,
  Reduction,
  axes,
  labelled,
  layout_for,
)
from jaxmpi._partition.layouts import SHARED
from jaxmpi._partition.partitioner import Partitioner, Values, bind, rule
from jaxmpi._partition.rules import indexing
from jaxmpi._runtime.wire import Reducer


@rule("dynamic_slice")
def _dynamic_slice(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (x, *starts), sizes = args, eqn.params["slice_sizes"]
  partial = [d for d, n in enumerate(x.shape) if sizes[d] < n]
  if not any(x.cut.on(d) for d in partial):
    labels = axes(x, partial)
    apply = lambda xs, shape: bind(eqn, xs, slice_sizes=shape)
    return labelled(
      p, eqn, args, [labels] + [[]] * len(starts), labels, apply=apply
    )
  known = [value.constant and int(value.constant()) for value in starts]

  def by_axis(x: Array, *starts: Array) -> Array:
    for d in partial:
      last = x.shape[d] - sizes[d]
      if (start := known[d]) is not None:
        start = min(max(start, 0), last)
        x = lax.slice_in_dim(x, start, start + sizes[d], axis=d)
      else:
        first = jnp.clip(starts[d].astype(int), 0, last)
        x = jnp.take(x, first + jnp.arange(sizes[d]), d, mode="clip")
    return x

  return p.inline(by_axis, args)


def _labels(eqn: JaxprEqn, args: Values) -> tuple[Labels, Labels, Labels]:
  """Those of the operand, the indices and the result."""
  (x, indices), numbers = args, eqn.params["dimension_numbers"]
  sizes, ndim = eqn.params["slice_sizes"], len(eqn.outvars[0].aval.shape)  # type: ignore[attr-defined]
  rows = [("row", d) for d in range(len(indices.shape) - 1)]
  whole: list[Any] = axes(
    x,
    [
      d
      for d, n in enumerate(x.shape)
      if sizes[d] < n or d in numbers.start_index_map
    ],
  )
  for d, row in zip(
    numbers.operand_batching_dims, numbers.start_indices_batching_dims
  ):
    whole[d] = rows[row]
  for d in numbers.collapsed_slice_dims:
    whole[d] = None
  gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
  window = (label for d, label in enumerate(whole) if d not in gone)
  batch = iter(rows)
  out = [
    next(window if d in numbers.offset_dims else batch) for d in range(ndim)
  ]
  return whole, [*rows, None], out


@rule("gather")
def _gather(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (x, indices), numbers = args, eqn.params["dimension_numbers"]
  sizes, indexed = eqn.params["slice_sizes"], numbers.start_index_map
  aval: Any = eqn.outvars[0].aval
  whole, rows, out = _labels(eqn, args)

  def apply(xs: Arrays, shape: Any, **changes: Any) -> Arrays:
    local = tuple(
      n if isinstance(label, int) else min(size, n)
      for label, size, n in zip(whole, sizes, xs[0].shape, strict=True)
    )
    if 0 in shape or not xs[0].size:
      return [jnp.zeros(shape, aval.dtype)]
    return bind(eqn, xs, slice_sizes=local, **changes)

  blocked = [cut for cut in x.cut.cuts if whole[cut.axis] is None]
  if blocked and (
    start := indexing.static_start(indices, indexed, x.shape, sizes)
  ):
    stop = np.add(start, sizes).tolist()
    return p.inline(
      lambda x: lax.slice(x, start, stop).reshape(aval.shape), [x]
    )
  if (
    not blocked
    or indices.is_cut
    or dtypes.issubdtype(aval.dtype, dtypes.extended)
    or not all(cut.axis in indexed and sizes[cut.axis] == 1 for cut in blocked)
  ):
    return labelled(p, eqn, args, [whole, rows], out, apply=apply)

  # Each rank reads the entries that it holds, and the ranks add those up.
  choice = {
    c.ranks: (whole[c.axis], c.runs) for c in x.cut.cuts if c not in blocked
  }
  layout = layout_for(choice, out)
  given = p.at(indices, layout_for(choice, rows))
  inside = indexing.clipped(given, indexed, x.shape, sizes)
  local, held = indexing.local_indices(inside, indexed, x, x.cut, p.rank)
  shape = layout.block_shape(aval.shape, p.rank)
  batch = [d for d in range(len(shape)) if d not in numbers.offset_dims]
  spread = lambda mask: lax.broadcast_in_dim(mask, shape, batch)
  unsure = {"indices_are_sorted": False, "unique_indices": False}
  (y,) = apply([x.block, local], shape, mode=indexing.CLIP, **unsure)
  y = lax.select(spread(held), y, jnp.zeros_like(y))
  over = [cut.ranks for cut in blocked]
  (result,) = Reduction.by(Reducer.SUM, y.dtype).across(
    p, [aval], [y], layout, over
  )
  if eqn.params["mode"] == indexing.DROP:
    fill = lax.full_like(y, eqn.params["fill_value"])
    result.block = lax.select(
      spread((given == inside).all(-1)), result.block, fill
    )
  if layout == SHARED and np.prod(indices.shape[:-1]) > 1:
    p.note_gather(result)
  return [result]
