"""Static slices, pads and concatenations.

They change the runs and send nothing. An operation that needs the result under
other runs moves it, which for a shifted slice is a halo exchange.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxmpi._partition import runs as spans
from jaxmpi._partition.labels import axes, choose, labelled, layout_for, operand
from jaxmpi._partition.layouts import Cut, Layout
from jaxmpi._partition.partitioner import Partitioner, Values, bind, rule
from jaxmpi._partition.runs import NOBODY, Runs
from jaxmpi._partition.values import Value


@rule("rev")
def _reverse(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (x,), dims = args, eqn.params["dimensions"]
  flipped = lambda layout: layout.with_runs(
    lambda axis, runs: runs.reversed() if axis in dims else runs
  )
  make = lambda layout: Value(
    x.aval, bind(eqn, [p.at(x, flipped(layout))])[0], layout
  )
  return [Value.unmade(x.aval, make, x) if x.make else make(flipped(x.cut))]


@rule("slice")
def _slice(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (x,), params = args, eqn.params
  aval: Any = eqn.outvars[0].aval
  steps = params["strides"] or [1] * len(x.shape)
  ranges = list(zip(params["start_indices"], params["limit_indices"], steps))

  def of(x: Value) -> Value:
    block, box = x.block, x.cut.box(x.shape, p.rank)
    for axis, held in enumerate(box):
      block = _local_slice(block, held, axis, *ranges[axis])
    layout = x.cut.with_runs(lambda axis, runs: runs.sliced(*ranges[axis]))
    return Value(aval, block, layout)

  def widened(axis: int, runs: Runs) -> Runs:
    start, _, step = ranges[axis]
    inside = runs.with_lengths(runs.lengths * step)
    edges = Runs([NOBODY], [start]), Runs([NOBODY], [x.shape[axis]])
    return Runs.joined([edges[0], inside, edges[1]]).sliced(0, x.shape[axis])

  make = lambda layout: of(p.made(x, layout.with_runs(widened)))
  return [Value.unmade(aval, make, x) if x.make else of(x)]


def _local_slice(
  x: Array, held: spans.Spans, axis: int, start: int, stop: int, step: int
) -> Array:
  inside = spans.intersection(held, np.array([[start, stop]]))
  firsts = inside[:, 0] + (start - inside[:, 0]) % step
  if step == 1 or len(inside) < 2:
    first, end = spans.count_before(held, [min([*firsts, stop]), stop]).tolist()
    if (first, end, step) == (0, x.shape[axis], 1):
      return x
    return lax.slice_in_dim(x, first, end, step, axis)
  chosen = [np.arange(a, b, step) for a, b in zip(firsts, inside[:, 1])]
  return jnp.take(x, spans.count_before(held, np.concatenate(chosen)), axis)


@rule("split")
def _split(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  axis = eqn.params["axis"]
  ends = [0, *itertools.accumulate(map(int, eqn.params["sizes"]))]
  pairs = list(itertools.pairwise(ends))
  return p.inline(
    lambda x: [lax.slice_in_dim(x, *ab, axis=axis) for ab in pairs], args
  )


@rule("concatenate")
def _concatenate(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  axis, aval = eqn.params["dimension"], eqn.outvars[0].aval
  args = [value for value in args if value.size]
  ends = [0, *itertools.accumulate(value.shape[axis] for value in args)]

  def make(layout: Layout) -> Value:
    blocks = [
      operand(
        p,
        value,
        layout.with_runs(
          lambda d, runs: runs.sliced(a, b) if d == axis else runs
        ),
      )
      for value, (a, b) in zip(args, itertools.pairwise(ends), strict=True)
    ]
    return Value(aval, lax.concatenate(blocks, axis), layout)

  if not any(value.is_cut for value in args):
    return [Value.unmade(aval, make, *args)]
  labels = axes(args[0])
  layout = layout_for(choose(p, args, [labels] * len(args), labels), labels)
  joined = [_joined(cut, args) for cut in layout.on(axis)]
  return [make(layout.without([axis]).extended(joined))]


def _joined(model: Cut, parts: Values) -> Cut:
  """Each part keeps its runs. One that has none gets some like `model`'s."""
  ranks, axis, _ = model
  found: list[Runs | None] = []
  for part in parts:
    own = [cut.runs for cut in part.cut.on(axis) if cut.ranks == ranks]
    length = part.shape[axis]
    if own or length == model.runs.length:
      found.append(own[0] if own else model.runs)
    elif 2 * ranks.parts * length > model.runs.length:
      found.append(Runs.even(length, ranks.parts))
    else:
      found.append(None)  # It is short, and goes with its neighbour.
  owner = next(runs for runs in found if runs).owners[0]
  every = []
  for part, runs in zip(parts, found, strict=True):
    every.append(runs or Runs([owner], [part.shape[axis]]))
    owner = every[-1].owners[-1]
  return Cut(ranks, axis, Runs.joined(every))


@rule("pad")
def _pad(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  x, config = args[0], eqn.params["padding_config"]
  padded = [axis for axis, widths in enumerate(config) if any(widths)]
  if not x.size:
    shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    return p.inline(lambda _, fill: lax.broadcast(fill, shape), args)
  if x.make or any(x.cut.on(axis) for axis in padded):
    return p.inline(lambda x, fill: _by_concatenation(x, fill, config), args)
  labels = axes(x, padded)
  return labelled(p, eqn, args, [labels, []], labels)


def _by_concatenation(
  x: Array, fill: Array, config: Sequence[Sequence[int]]
) -> Array:
  def filled(like: Array, axis: int, length: int) -> Array:
    return lax.broadcast(
      fill, (*like.shape[:axis], length, *like.shape[axis + 1 :])
    )

  for axis, (low, high, interior) in enumerate(config):
    if interior:
      x = jnp.expand_dims(x, axis + 1)
      x = lax.concatenate([x, filled(x, axis + 1, interior)], axis + 1)
      x, high = lax.collapse(x, axis, axis + 2), high - interior
    edges = [filled(x, axis, max(n, 0)) for n in (low, high)]
    if max(low, high) > 0:
      x = lax.concatenate([edges[0], x, edges[1]], axis)
    if min(low, high) < 0:
      x = lax.slice_in_dim(
        x, max(-low, 0), x.shape[axis] + min(high, 0), axis=axis
      )
  return x
