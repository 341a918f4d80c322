"""Between a whole array and a stack of its blocks, in a few operations.

The blocks of a grid differ in length by at most 1, and the longer come first.
In a stack, each of the shorter has one more slice, which nothing reads.
"""

import math
from collections.abc import Iterable, Sequence

from jax import Array, lax

from jaxmpi._domains.specs import Shape, with_lengths
from jaxmpi._ops.uneven import Counts


def lengthened(block: Array, axes: Shape, lengths: Iterable[int]) -> Array:
  for axis, length in zip(axes, lengths, strict=True):
    if block.shape[axis] < length:
      last = lax.slice_in_dim(block, -1, None, axis=axis)
      block = lax.concatenate([block, last], axis)
  return block


def shortened(block: Array, axes: Shape, lengths: Iterable[int]) -> Array:
  limits = with_lengths(block.shape, axes, lengths)
  return lax.slice(block, [0] * block.ndim, limits)


def _kinds(counts: Counts) -> list[tuple[int, int, int]]:
  """For each length of block: the first of them, how many, and that length."""
  return [(counts.index(n), counts.count(n), n) for n in dict.fromkeys(counts)]


def joined(stack: Array, axes: Shape, counts: Sequence[Counts]) -> Array:
  x = stack.reshape(*map(len, counts), *stack.shape[1:])
  for done, (axis, lengths) in enumerate(zip(axes, counts, strict=True)):
    at = axis + len(axes) - done - 1  # Other axes of ranks still come before.
    x = x.transpose(*range(1, at + 1), 0, *range(at + 1, x.ndim))
    parts = []
    for first, number, length in _kinds(lengths):
      part = lax.slice_in_dim(x, first, first + number, axis=at)
      part = lax.slice_in_dim(part, 0, length, axis=at + 1)
      parts.append(lax.collapse(part, at, at + 2))
    x = lax.concatenate(parts, at)
  return x


def stacked(whole: Array, axes: Shape, counts: Sequence[Counts]) -> Array:
  x = whole
  for done, (axis, lengths) in enumerate(zip(axes, counts, strict=True)):
    at, parts = axis + done, []
    for first, number, length in _kinds(lengths):
      start = sum(lengths[:first])
      part = lax.slice_in_dim(x, start, start + number * length, axis=at)
      part = part.reshape(*x.shape[:at], number, length, *x.shape[at + 1 :])
      parts.append(lengthened(part, (at + 1,), lengths[:1]))
    x = lax.concatenate(parts, at)
    x = x.transpose(*range(done), at, *range(done, at), *range(at + 1, x.ndim))
  return x.reshape(math.prod(map(len, counts)), *x.shape[len(axes) :])
