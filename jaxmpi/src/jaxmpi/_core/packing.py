"""A pytree as one array of rows for each dtype.

The packing depends only on the leaves' order, sizes and dtypes, so ranks agree
on it whichever of their leaves are constant, batched or unused.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmpi._core.primitive import has_derivative
from jaxmpi._runtime import jax_internals

type PyTree = Any


def whole_bytes(dtype: np.dtype) -> np.dtype:
  """The dtype in which `dtype` travels. XLA packs those of under 8 bits."""
  if jax_internals.itemsize_bits(dtype) >= 8:
    return dtype
  return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.integer) else np.float32)


def strong(x: Any) -> Array:
  """Drops a weak type, which could make ranks promote a result differently."""
  return lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x


def _is_key(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


class Packed:
  """The leaves of `tree`, side by side in `buffers`.

  Args:
    tree: arrays.
    row_count: the length of every leaf's leading axis, or None if a whole leaf
      is one row.
    wire: gives the dtype in which a dtype travels.
  """

  def __init__(
    self,
    tree: PyTree,
    row_count: int | None = None,
    wire: Callable[[np.dtype], np.dtype] = whole_bytes,
  ) -> None:
    self._leaves, self._tree = jax.tree.flatten(tree)
    arrays = [jax.random.key_data(x) if _is_key(x) else x for x in self._leaves]
    self._shapes = [x.shape[row_count is not None :] for x in arrays]
    self._sizes = [math.prod(shape) for shape in self._shapes]
    groups: dict[np.dtype, list[int]] = {}
    for i in sorted(
      range(len(arrays)),
      key=lambda i: (has_derivative(arrays[i]), arrays[i].dtype.name),
    ):
      groups.setdefault(arrays[i].dtype, []).append(i)
    groups.pop(jax.dtypes.float0, None)  # An integer's gradient has no data.
    self._groups = groups
    height = 1 if row_count is None else row_count
    self.buffers: list[Array] = []
    self.row_shapes = [
      self._shapes[group[0]] if len(group) == 1 else None
      for group in groups.values()
    ]
    for dtype, group in groups.items():
      columns = [arrays[i].reshape(height, self._sizes[i]) for i in group]
      self.buffers.append(lax.concatenate(columns, 1).astype(wire(dtype)))

  def unpack(
    self, buffers: Sequence[Array], row_count: int | None = None
  ) -> PyTree:
    """The tree again, from other rows. `row_count` gives a leading axis."""
    lead = () if row_count is None else (row_count,)
    leaves: list[Any] = [
      np.zeros(lead + shape, x.dtype) if x.dtype == jax.dtypes.float0 else None
      for x, shape in zip(self._leaves, self._shapes, strict=True)
    ]
    for (dtype, group), y in zip(self._groups.items(), buffers, strict=True):
      y, sizes = y.astype(dtype), [self._sizes[i] for i in group]
      columns = lax.split(y, sizes, 1) if len(group) > 1 else [y]
      for i, column in zip(group, columns, strict=True):
        leaves[i] = column.reshape(lead + self._shapes[i])
        if _is_key(self._leaves[i]):
          impl = jax.random.key_impl(self._leaves[i])
          leaves[i] = jax.random.wrap_key_data(leaves[i], impl=impl)
    return jax.tree.unflatten(self._tree, leaves)
