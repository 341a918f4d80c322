"""What reading and writing by index have in common."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmpi._domains.specs import Shape
from jaxmpi._partition import runs
from jaxmpi._partition.layouts import Layout
from jaxmpi._partition.values import Value

CLIP = lax.GatherScatterMode.CLIP
DROP = lax.GatherScatterMode.FILL_OR_DROP


def local_indices(
  indices: Array, indexed: Sequence[int], x: Value, layout: Layout, rank: int
) -> tuple[Array, Array]:
  """Turns indices in the whole of `x` into indices in this rank's block.

  Args:
    indices: along its last axis, an index for each of the axes `indexed`.

  Returns:
    Those, and whether the rank holds the entry. If not, they are out of bounds.
  """
  box, columns = layout.box(x.shape, rank), jnp.unstack(indices, axis=-1)
  held, local = jnp.ones(indices.shape[:-1], bool), []
  for axis, index in zip(indexed, columns, strict=True):
    if layout.on(axis):
      starts, stops = np.vstack([[0, 0], box[axis]]).T
      shifts = np.cumsum(stops - starts) - stops
      span = jnp.searchsorted(starts, index, "right") - 1
      inside = (index >= 0) & (index < jnp.asarray(stops)[span])
      shifted = index + jnp.asarray(shifts)[span]
      index, held = (
        jnp.where(inside, shifted, runs.total(box[axis])),
        held & inside,
      )
    local.append(index.astype(int))
  return jnp.stack(local, -1), held


def clipped(
  indices: Array, indexed: Sequence[int], shape: Shape, window: Shape
) -> Array:
  last = np.array([shape[axis] - window[axis] for axis in indexed])
  return jnp.clip(indices.astype(int), 0, last)


def static_start(
  indices: Value, indexed: Sequence[int], shape: Shape, window: Shape
) -> list[int] | None:
  """Where a window begins, if there is one, it is known, and it fits."""
  if not indices.constant or len(indices.shape) != 1:
    return None
  given = dict(
    zip(indexed, np.asarray(indices.constant()).tolist(), strict=True)
  )
  start = [given.get(axis, 0) for axis in range(len(shape))]
  fits = all(
    0 <= i <= n - w for i, n, w in zip(start, shape, window, strict=True)
  )
  return start if fits else None
