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


def is_key(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def describe(
  paths: Sequence[str], leaves: Sequence[Any], split: bool = False
) -> str:
  """The place, dtype and shape of each leaf. If `split`, not its first axis.

  The places stand for the tree, whose static data may differ by rank.
  """
  parts = [
    f"{path}{': ' * bool(path)}{x.dtype}[{','.join(map(str, x.shape[split:]))}]"
    for path, x in zip(paths, leaves, strict=True)
    if x.dtype != jax.dtypes.float0
  ]
  return re.sub(" at 0x[0-9a-f]+", "", ", ".join(parts)) or "None"


class Grouped:
  """The leaves of `tree`, with the indices of those that have each dtype.

  Attributes:
    arrays: the leaves, with integers in place of keys.
    paths: where they lie in the user's pytree, which by default is `tree`.
  """

  def __init__(self, tree: PyTree, paths: Sequence[str] | None = None) -> None:
    places, self._tree = jax.tree.flatten_with_path(tree)
    self.leaves = [leaf for _, leaf in places]
    self.paths = paths or [jax.tree_util.keystr(path) for path, _ in places]
    arrays = [jax.random.key_data(x) if is_key(x) else x for x in self.leaves]
    self.arrays = arrays
    self.groups: dict[np.dtype, list[int]] = {}
    for i in sorted(
      range(len(arrays)),
      key=lambda i: (has_derivative(arrays[i]), arrays[i].dtype.name),
    ):
      self.groups.setdefault(arrays[i].dtype, []).append(i)
    self.groups.pop(jax.dtypes.float0, None)  # An integer's gradient is empty.

  def rebuild(self, arrays: Sequence[Any]) -> PyTree:
    leaves = [
      jax.random.wrap_key_data(y, impl=jax.random.key_impl(x))
      if is_key(x)
      else y
      for x, y in zip(self.leaves, arrays, strict=True)
    ]
    return jax.tree.unflatten(self._tree, leaves)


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
    self._grouped = grouped = Grouped(tree, paths)
    arrays = grouped.arrays
    self._shapes = [x.shape[row_count is not None :] for x in arrays]
    self.text = describe(grouped.paths, grouped.leaves, row_count is not None)
    self.buffers: list[Array] = []
    self.contents: list[Contents] = []
    for dtype, group in grouped.groups.items():
      shapes = tuple(self._shapes[i] for i in group)
      rows = columns.join([arrays[i] for i in group], shapes)
      rows = rows.reshape(1, rows.size) if row_count is None else rows
      self.buffers.append(rows.astype(wire(dtype)))
      sizes = tuple(map(math.prod, shapes))
      shape = shapes[0] if len(group) == 1 else None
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
      for x, shape in zip(self._grouped.leaves, self._shapes, strict=True)
    ]
    groups = self._grouped.groups
    for (dtype, group), y in zip(groups.items(), buffers, strict=True):
      shapes = tuple(self._shapes[i] for i in group)
      # XLA's GPU compiler fails on a bool that goes straight to a packed dtype.
      rows = y.astype(whole_bytes(dtype)).astype(dtype)
      rows = rows.reshape(lead + y.shape[-1:])
      for i, leaf in zip(group, columns.split(rows, shapes), strict=True):
        leaves[i] = leaf
    return self._grouped.rebuild(leaves)
