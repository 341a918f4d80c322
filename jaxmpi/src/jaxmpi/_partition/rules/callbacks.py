"""Keeps the whole results of a pure callback out of XLA's buffers.

XLA sets memory aside for every branch, taken or not, and libraries raise their
errors from a callback in one. So the host hands back only this rank's blocks.
A callback that takes such a result computes it again on the host.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxmpi._partition import partitioner
from jaxmpi._partition.layouts import SHARED
from jaxmpi._partition.partitioner import Partitioner, Values, rule
from jaxmpi._partition.runs import Spans
from jaxmpi._partition.values import Value


@rule("pure_callback", creates=True)
def _callback(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values | None:
  if any(value.is_cut and not value.on_host for value in args):
    return None
  avals: list[Any] = [v.aval for v in eqn.outvars]
  layouts = [
    p.guess(a.shape) if a.size >= partitioner.LARGE else SHARED for a in avals
  ]
  if not any(layout.cuts for layout in layouts) and not any(
    v.is_cut for v in args
  ):
    return None
  needs = [v.host_operands if v.is_cut else (v,) for v in args]
  operands = tuple(value for some in needs for value in some)
  recipes = [value.on_host if value.is_cut else None for value in args]
  counts, function = [*map(len, needs)], eqn.params["callback"]

  def wholes(*xs: Any) -> Sequence[Any]:
    given = iter(xs)
    groups = [[next(given) for _ in range(count)] for count in counts]
    results: Sequence[Any] = function(
      *(f(*group) if f else group[0] for f, group in zip(recipes, groups))
    )
    return results

  boxes = [its.box(a.shape, p.rank) for its, a in zip(layouts, avals)]
  blocks = jax.pure_callback(
    lambda *xs: [*map(_block, wholes(*xs), avals, boxes)],
    [*map(p.block_aval, avals, layouts)],
    *(p.at(value, SHARED) for value in operands),
  )
  one = lambda i, *xs: wholes(*xs)[i]
  return [
    Value(*parts, on_host=functools.partial(one, i), host_operands=operands)
    for i, parts in enumerate(zip(avals, blocks, layouts, strict=True))
  ]


def _block(whole: Any, aval: Any, box: Sequence[Spans]) -> np.ndarray:
  block = np.asarray(whole)
  if block.shape != aval.shape:
    raise ValueError(
      f"A callback returned shape {block.shape}, and not {aval.shape}."
    )
  for axis, spans in enumerate(box):
    indices = [np.arange(*span) for span in [(0, 0), *spans]]
    block = block.take(np.concatenate(indices), axis)
  return block
