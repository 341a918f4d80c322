"""Writes entries by index: the scatters and `dynamic_update_slice`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxmpi._domains.specs import Shape
from jaxmpi._partition.labels import (
  Arrays,
  Labels,
  Reduction,
  axes,
  choose,
  labelled,
  layout_for,
  operand,
)
from jaxmpi._partition.partitioner import Partitioner, Values, bind, rule
from jaxmpi._partition.rules import indexing
from jaxmpi._partition.values import Value
from jaxmpi._runtime.wire import Reducer

_COMBINE: dict[str, Any] = {
  "scatter": lambda old, new: new,
  "scatter-add": jnp.add,
  "scatter-max": jnp.maximum,
  "scatter-min": jnp.minimum,
  "scatter-mul": jnp.multiply,
  "scatter-sub": jnp.subtract,
}


@rule("dynamic_update_slice")
def _dynamic_update(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  x, update, *starts = args
  partial = [d for d, n in enumerate(x.shape) if update.shape[d] < n]
  long = [d for d in partial if update.shape[d] > 1]
  if not any(x.cut.on(d) for d in partial) and not any(
    map(update.cut.on, long)
  ):
    labels = axes(x, partial)
    return labelled(p, eqn, args, [labels, labels] + [[]] * len(starts), labels)
  if all(value.constant for value in starts):
    known = [int(value.constant()) for value in starts if value.constant]
    start = np.clip(known, 0, np.subtract(x.shape, update.shape)).tolist()
    return p.inline(functools.partial(_written, start), [x, update])

  def by_selection(x: Array, update: Array, *starts: Array) -> Array:
    inside = jnp.ones(x.shape, bool)
    for d in partial:
      n, length = x.shape[d], update.shape[d]
      index = jnp.arange(n) - jnp.clip(starts[d].astype(int), 0, n - length)
      inside &= lax.broadcast_in_dim(
        (index >= 0) & (index < length), x.shape, [d]
      )
      if length > 1:
        update = jnp.take(update, index, d, mode="clip")
    return lax.select(inside, jnp.broadcast_to(update, x.shape), x)

  return p.inline(by_selection, args)


def _written(start: list[int], x: Array, update: Array, axis: int = 0) -> Array:
  if x.shape == update.shape:
    return update
  ends = 0, start[axis], start[axis] + update.shape[axis], x.shape[axis]
  parts = [
    lax.slice_in_dim(x, ends[i], ends[i + 1], axis=axis) for i in range(3)
  ]
  parts[1] = _written(start, parts[1], update, axis + 1)
  return lax.concatenate([part for part in parts if part.shape[axis]], axis)


def _window(eqn: JaxprEqn, args: Values) -> Shape:
  """How much of each axis of the operand one index writes."""
  (x, _, updates), numbers = args, eqn.params["dimension_numbers"]
  lengths = (updates.shape[d] for d in numbers.update_window_dims)
  single = *numbers.inserted_window_dims, *numbers.operand_batching_dims
  return tuple(1 if d in single else next(lengths) for d in range(len(x.shape)))


def _labels(eqn: JaxprEqn, args: Values) -> tuple[Labels, Labels, Labels]:
  """Those of the operand, the indices and the updates."""
  (x, indices, updates), numbers = args, eqn.params["dimension_numbers"]
  window, indexed = _window(eqn, args), numbers.scatter_dims_to_operand_dims
  rows = [("row", d) for d in range(len(indices.shape) - 1)]
  whole: list[Any] = axes(
    x, [d for d, n in enumerate(x.shape) if window[d] < n or d in indexed]
  )
  for d in numbers.inserted_window_dims:
    whole[d] = None
  for d, row in zip(
    numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
  ):
    whole[d] = rows[row]
  single = *numbers.inserted_window_dims, *numbers.operand_batching_dims
  inner, batch = (a for d, a in enumerate(whole) if d not in single), iter(rows)
  given = [
    next(inner if d in numbers.update_window_dims else batch)
    for d in range(len(updates.shape))
  ]
  return whole, [*rows, None], given


@rule(*_COMBINE)
def _scatter(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (x, indices, updates), name = args, eqn.primitive.name
  indexed = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
  if not (indices.size and updates.size) and indexed:
    return [x]
  window, ins = _window(eqn, args), _labels(eqn, args)
  whole = ins[0]
  blocked = [cut for cut in x.cut.cuts if whole[cut.axis] is None]
  plain = name != "scatter" or eqn.params["update_jaxpr"] is None
  if plain and (blocked or updates.is_cut or x.make):
    if start := indexing.static_start(indices, indexed, x.shape, window):
      stop = np.add(start, window).tolist()

      def in_window(x: Array, updates: Array) -> Array:
        new = _COMBINE[name](lax.slice(x, start, stop), updates.reshape(window))
        return _written(start, x, new)

      return p.inline(in_window, [x, updates])

  choice = choose(p, args[1:], ins[1:], ())
  if name in ("scatter-add", "scatter-sub") and any(
    label not in whole for label, _ in choice.values()
  ):
    return _by_sum(p, eqn, args, ins)
  # Any other scatter needs the rows of the indices in their order.
  only_kept = lambda labels: [a if a in whole else None for a in labels]
  ins = whole, only_kept(ins[1]), only_kept(ins[2])
  if blocked and all(
    c.axis in indexed and window[c.axis] == 1 for c in blocked
  ):
    return [_into_blocks(p, eqn, args, ins)]
  return labelled(
    p, eqn, args, ins, whole, apply=functools.partial(_apply, eqn)
  )


def _apply(
  eqn: JaxprEqn, xs: Arrays, shape: Any = None, **changes: Any
) -> Arrays:
  return bind(eqn, xs, **changes) if xs[0].size and xs[2].size else xs[:1]


def _by_sum(
  p: Partitioner, eqn: JaxprEqn, args: Values, ins: tuple[Labels, ...]
) -> Values:
  """Each rank adds its rows to zeros, and the ranks sum those."""
  x, *rest = args

  def apply(xs: Arrays, shape: Shape) -> Arrays:
    return _apply(eqn, [jnp.zeros(shape, x.aval.dtype), *xs])

  reduction = Reduction.by(Reducer.SUM, x.aval.dtype)
  (total,) = labelled(
    p, eqn, rest, ins[1:], ins[0], apply=apply, reduction=reduction
  )
  if len(total.cut.cuts) < len(x.cut.cuts):
    p.note_gather(total)
  return p.inline(jnp.add, [x, total])


def _into_blocks(
  p: Partitioner, eqn: JaxprEqn, args: Values, ins: tuple[Labels, ...]
) -> Value:
  """Each rank takes all of the updates, and drops those of other blocks."""
  x, indexed = (
    args[0],
    eqn.params["dimension_numbers"].scatter_dims_to_operand_dims,
  )
  labelled_cuts = [cut for cut in x.cut.cuts if ins[0][cut.axis] is not None]
  choice = {cut.ranks: (ins[0][cut.axis], cut.runs) for cut in labelled_cuts}
  indices, updates = (
    operand(p, value, layout_for(choice, labels))
    for value, labels in zip(args[1:], ins[1:], strict=True)
  )
  if eqn.params["mode"] == indexing.CLIP:
    indices = indexing.clipped(indices, indexed, x.shape, _window(eqn, args))
  local, _ = indexing.local_indices(indices, indexed, x, x.cut, p.rank)
  unsure = {"indices_are_sorted": False, "unique_indices": False}
  (y,) = _apply(eqn, [x.block, local, updates], mode=indexing.DROP, **unsure)
  return Value(x.aval, y, x.cut)
