"""Primitives that rearrange axes. They seldom need a message."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxmpi._domains.specs import Shape
from jaxmpi._partition.labels import axes, labelled, operand
from jaxmpi._partition.layouts import Cut, Layout, reshaped
from jaxmpi._partition.partitioner import Partitioner, Values, rule
from jaxmpi._partition.runs import Runs
from jaxmpi._partition.values import Value


@rule("transpose")
def _transpose(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  return labelled(p, eqn, args, [axes(args[0])], eqn.params["permutation"])


@rule("squeeze", "unstack")
def _remove_axes(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  params = eqn.params
  labels = axes(args[0], params.get("dimensions") or [params["axis"]])
  return labelled(p, eqn, args, [labels], [d for d in labels if d is not None])


@rule("stack")
def _stack(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  labels, new = axes(args[0]), eqn.params["axis"]
  out = [*labels[:new], None, *labels[new:]]
  return labelled(p, eqn, args, [labels] * len(args), out)


@rule("tile")
def _tile(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  def repeated(x: Array) -> Array:
    shape = [n for pair in zip(eqn.params["reps"], x.shape) for n in pair]
    copies = lax.broadcast_in_dim(x, shape, range(1, len(shape), 2))
    return copies.reshape(eqn.outvars[0].aval.shape)  # type: ignore[attr-defined]

  return p.inline(repeated, args)


def _mapped(layout: Layout, old: Shape, new: Shape) -> Layout:
  """Those of its cuts that survive a reshape."""
  return Layout.of(filter(None, (reshaped(c, old, new) for c in layout.cuts)))


@rule("reshape")
def _reshape(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (x,), order = args, eqn.params["dimensions"]
  aval: Any = eqn.outvars[0].aval
  old, new = x.shape, aval.shape
  if order is not None:
    return p.inline(lambda x: jnp.transpose(x, order).reshape(new), args)

  def make(wanted: Layout) -> Value:
    before = _mapped(wanted, new, old)
    kept = {cut.ranks for cut in before.cuts}
    after = Layout.of(cut for cut in wanted.cuts if cut.ranks in kept)
    block = operand(p, x, before).reshape(after.block_shape(new, p.rank))
    return Value(aval, block, after)

  if x.make:
    return [Value.unmade(aval, make, x)]
  layout = _mapped(x.cut, old, new)
  if len(layout.cuts) == len(x.cut.cuts):
    return [
      Value(aval, x.block.reshape(layout.block_shape(new, p.rank)), layout)
    ]
  if len(old) > 1 and new:  # Any cut survives into one axis, and out of it.
    return p.inline(lambda x: lax.reshape(x, [x.size]).reshape(new), args)
  for ranks, _, _ in x.cut.cuts:  # Its blocks end in the middle of rows.
    if new and layout.has_room_for(ranks):
      axis = next((d for d, n in enumerate(new) if n >= ranks.parts), 0)
      even = Cut(ranks, axis, Runs.even(new[axis], ranks.parts))
      layout = layout.extended([even])
  return [make(layout)]
