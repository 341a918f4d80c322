"""The rule for a primitive whose axes can be labelled, as in `einsum`.

Axes with one label are cut alike. A label that no result has is reduced over.
An axis whose label is None must not be cut.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxmpi._domains.specs import Shape
from jaxmpi._partition import moves
from jaxmpi._partition.layouts import SHARED, Cut, Layout, Ranks
from jaxmpi._partition.partitioner import Partitioner, Values, bind
from jaxmpi._partition.runs import Runs
from jaxmpi._partition.values import Value, shape_of
from jaxmpi._runtime.wire import Reducer

type Labels = Sequence[Hashable | None]
type Choice = dict[Ranks, tuple[Hashable, Runs]]
type Arrays = Sequence[Array]
# Gives this rank's results, from its operands and its first result's shape.
type Apply = Callable[[Arrays, Shape], Arrays]


def axes(value: Any, but: Iterable[int] = ()) -> list[int | None]:
  """Labels each axis with its number."""
  fixed = set(but)
  return [None if d in fixed else d for d in range(len(shape_of(value)))]


def layout_for(choice: Choice, labels: Labels) -> Layout:
  return Layout.of(
    Cut(ranks, list(labels).index(label), runs)
    for ranks, (label, runs) in choice.items()
    if label in labels
  )


def choose(
  p: Partitioner, args: Values, ins: Sequence[Labels], kept: Labels
) -> Choice:
  """The largest operands stay where they are, if they may.

  A cut that an axis may not have moves to one with a label in `kept`, by
  `alltoall`. If there is no such axis, the operand is gathered.
  """
  choice: Choice = {}
  has_room = lambda ranks: all(ranks.crosses(other) for other in choice)
  ordered = sorted(
    (pair for pair in zip(args, ins, strict=True) if pair[0].is_cut),
    key=lambda pair: (-pair[0].size, not p.is_declared(pair[0].cut)),
  )
  cuts = [(v, labels, cut) for v, labels in ordered for cut in v.cut.cuts]
  # A cut that gives one rank everything is a last resort.
  cuts.sort(key=lambda each: len(each[2].runs.owners) == 1)
  for _, labels, cut in cuts:
    if labels[cut.axis] is not None and has_room(cut.ranks):
      choice[cut.ranks] = labels[cut.axis], cut.runs
  for value, labels, cut in cuts:
    free = [
      (length, label)
      for length, label in zip(value.shape, labels, strict=True)
      if label is not None and label in kept and length >= cut.ranks.parts
    ]
    if free and value.shape[cut.axis] > 1 and has_room(cut.ranks):
      choice[cut.ranks] = _even_cut(choice, free, cut.ranks.parts)
  return choice


def _even_cut(
  choice: Choice, free: Sequence[tuple[int, Hashable]], parts: int
) -> tuple[Hashable, Runs]:
  def present(length: int, label: Hashable) -> Runs:
    found = [runs for its, runs in choice.values() if its == label]
    return max(
      found or [Runs([0], [length])], key=lambda runs: len(runs.owners)
    )

  options = [(label, present(length, label)) for length, label in free]
  label, runs = max(options, key=lambda option: option[1].lengths.max())
  return label, runs.subdivided(parts)


def operand(p: Partitioner, value: Value, layout: Layout) -> Array:
  """As `p.at`, but it takes note if that gathers."""

  def share(layout: Layout) -> int:
    cuts = [cut for cut in layout.cuts if value.shape[cut.axis] > 1]
    return functools.reduce(lambda n, cut: n * cut.ranks.parts, cuts, 1)

  if share(layout) < share(value.cut):
    p.note_gather(value)
  return p.at(value, layout)


@dataclasses.dataclass(frozen=True)
class Reduction:
  """How the partial results of ranks combine."""

  reducer: Reducer | None  # If MPI can do it.
  local: Callable[[Arrays], Arrays]  # Removes axis 0 of a stack of them.

  @classmethod
  def by(cls, reducer: Reducer, dtype: Any) -> "Reduction":
    if jnp.issubdtype(dtype, jnp.bool_):
      reducer = _LOGICAL[reducer]
    f = _LOCAL[reducer]
    unordered = reducer in (Reducer.MAX, Reducer.MIN) and jnp.issubdtype(
      dtype, jnp.complexfloating
    )
    local = lambda xs: [f(x, axis=0).astype(x.dtype) for x in xs]
    return cls(None if unordered else reducer, local)

  def across(
    self,
    p: Partitioner,
    avals: Sequence[Any],
    ys: Arrays,
    layout: Layout,
    over: Sequence[Ranks],
  ) -> list[Value]:
    found = None
    if self.reducer is not None and not layout.cuts:
      found = moves.allreduce(p.site, ys, self.reducer, over)
    exact = found is not None
    found = found or moves.stack_and_reduce(
      p.site, ys, avals[0].shape, layout, over, self.local
    )
    return [
      Value(aval, y, layout, exact=exact)
      for aval, y in zip(avals, found, strict=True)
    ]


_LOCAL: dict[Reducer, Any] = {
  Reducer.SUM: jnp.sum,
  Reducer.PROD: jnp.prod,
  Reducer.MAX: jnp.max,
  Reducer.MIN: jnp.min,
  Reducer.BAND: jnp.bitwise_and.reduce,
  Reducer.BOR: jnp.bitwise_or.reduce,
  Reducer.BXOR: jnp.bitwise_xor.reduce,
}
_LOGICAL = {reducer: reducer for reducer in _LOCAL} | {
  Reducer.SUM: Reducer.BOR,
  Reducer.PROD: Reducer.BAND,
}


def labelled(
  p: Partitioner,
  eqn: core.JaxprEqn,
  args: Values,
  ins: Sequence[Labels],
  out: Labels,
  *,
  apply: Apply | None = None,
  reduction: Reduction | None = None,
  creates: bool = False,
) -> list[Value]:
  """Evaluates `eqn`, whose results begin with the axes that `out` labels.

  Args:
    apply: by default, `eqn` is bound as it is.
    reduction: needed if a label is missing from `out`.
    creates: whether to put the work off even if all operands are made.
  """
  avals = [v.aval for v in eqn.outvars]

  def run(choice: Choice) -> list[Value]:
    layout = layout_for(choice, out)
    xs = [
      operand(p, value, layout_for(choice, labels))
      for value, labels in zip(args, ins, strict=True)
    ]
    shape = layout.block_shape(shape_of(avals[0]), p.rank)
    ys = apply(xs, shape) if apply else bind(eqn, xs)
    over = sorted(r for r, (label, _) in choice.items() if label not in out)
    if reduction and over:
      return reduction.across(p, avals, ys, layout, over)
    return [Value(aval, y, layout) for aval, y in zip(avals, ys, strict=True)]

  if any(value.is_cut for value in args):
    return run(choose(p, args, ins, out))
  if reduction:  # Share out a sum of random numbers, say.
    likely = [
      Value(v.aval, layout=p.guess(v.shape) if v.make else SHARED) for v in args
    ]
    choice = choose(p, likely, ins, ())
    if any(label not in out for label, _ in choice.values()):
      return run(choice)
  if not (creates or any(value.make for value in args)):
    return run({})

  @functools.cache
  def results(layout: Layout) -> list[Value]:
    cuts = [cut for cut in layout.cuts if cut.axis < len(out)]
    return run(
      {c.ranks: (out[c.axis], c.runs) for c in cuts if out[c.axis] is not None}
    )

  return [
    Value.unmade(aval, lambda layout, i=i: results(layout)[i], *args)  # type: ignore[misc]
    for i, aval in enumerate(avals)
  ]
