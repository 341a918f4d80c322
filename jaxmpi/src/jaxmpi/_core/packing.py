"""A pytree as one array of rows for each dtype.

The packing depends only on the leaves' order, sizes and dtypes, so ranks agree
on it whichever of their leaves are constant, batched or unused.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmpi._core import columns
from jaxmpi._core.primitive import has_derivative
from jaxmpi._core.site import Contents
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


def _describe(paths: Sequence[str], leaves: Sequence[Any], split: bool) -> str:
  """The place, dtype and shape of each leaf. If `split`, not its first axis.

  The places stand for the tree, whose static data may differ by rank.
  """
  parts = [
    f"{path}{': ' * bool(path)}{x.dtype}[{','.join(map(str, x.shape[split:]))}]"
    for path, x in zip(paths, leaves, strict=True)
    if x.dtype != jax.dtypes.float0
  ]
  return re.sub(" at 0x[0-9a-f]+", "", ", ".join(parts)) or "None"


class Packed:
  """The leaves of `tree`, side by side in `buffers`, each with its `contents`.

  Args:
    tree: arrays.
    row_count: the length of every leaf's leading axis, or None if a whole leaf
      is one row.
    wire: gives the dtype in which a dtype travels.
    paths: where the leaves lie in the user's pytree, if that is not `tree`.
  """

  def __init__(
    self,
    tree: PyTree,
    row_count: int | None = None,
    wire: Callable[[np.dtype], np.dtype] = whole_bytes,
    paths: Sequence[str] | None = None,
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
    if paths is None:
      places = jax.tree.leaves_with_path(tree)
      paths = [jax.tree_util.keystr(path) for path, _ in places]
    self.text = _describe(paths, self._leaves, split=row_count is not None)
    self.contents: list[Contents] = []
    for dtype, group in groups.items():
      leaves = [arrays[i].reshape(height, self._sizes[i]) for i in group]
      self.buffers.append(columns.join(leaves).astype(wire(dtype)))
      sizes = tuple(self._sizes[i] for i in group)
      shape = self._shapes[group[0]] if len(group) == 1 else None
      self.contents.append(Contents(self.text, dtype, sizes, shape))

  def parts(self) -> list[tuple[Array, Contents]]:
    return list(zip(self.buffers, self.contents, strict=True))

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
      for i, column in zip(group, columns.split(y, sizes), strict=True):
        leaves[i] = column.reshape(lead + self._shapes[i])
        if _is_key(self._leaves[i]):
          impl = jax.random.key_impl(self._leaves[i])
          leaves[i] = jax.random.wrap_key_data(leaves[i], impl=impl)
    return jax.tree.unflatten(self._tree, leaves)
