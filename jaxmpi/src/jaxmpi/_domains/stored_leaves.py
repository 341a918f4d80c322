"""The leaves of a pytree as they go to a file, and as they come back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmpi._core.packing import is_key
from jaxmpi._core.site import Site
from jaxmpi._domains import specs
from jaxmpi._domains.specs import Shape, Spec

_SCALARS = bool, int, float, complex, str
_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


class Leaf:
  """A leaf to save, or one that gives the shape and dtype to restore.

  Attributes:
    dtype_name: as the index has it.
    dtype: that of the data, which for a key is an array of integers.
    block: the shape of this rank's data.
    whole: that of all ranks' data.
    starts: where the one lies in the other.
  """

  def __init__(self, site: Site, path: str, x: Any, spec: Spec | None) -> None:
    where = f"tree{path}"
    if isinstance(x, jax.core.Tracer):
      advice = "Call it outside jit, grad and vmap."
      raise TypeError(site.fault("arrays", f"a traced one at {where}", advice))
    self.path, self.spec, self._x = path, spec, x
    self._is_scalar = not isinstance(x, _ARRAYS)
    like = np.asarray(x) if isinstance(x, _SCALARS) else x
    if not isinstance(like, _ARRAYS) or like.dtype in (
      object,
      jax.dtypes.float0,
    ):
      found = f"{getattr(x, 'dtype', type(x).__name__)} at {where}"
      raise TypeError(site.fault("arrays, numbers and strings", found))
    kinds = (kind.__name__ for kind in _SCALARS if isinstance(x, kind))
    self.dtype_name = (
      f"Python {next(kinds)}" if self._is_scalar else str(x.dtype)
    )
    data = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
    self.dtype = np.dtype(data.dtype)
    self.block = self.whole = tuple(data.shape)
    self.starts: Shape = (0,) * len(self.block)
    if spec is not None:
      shape = specs.whole_shape(site, spec, tuple(like.shape), where)
      self.whole = shape + self.block[len(shape) :]
      axes = specs.axes_in(site, spec, shape, where)
      firsts = [part.start for part in spec.slices]
      self.starts = specs.with_lengths(self.starts, axes, firsts)

  def __str__(self) -> str:
    how = "shared" if self.spec is None else f"in {self.spec!r}"
    return f"tree{self.path}, {self.dtype_name}{list(self.whole)} {how}"

  def data(self) -> np.ndarray:
    x = self._x
    if not self._is_scalar and is_key(x):
      x = jax.random.key_data(x)
    return np.asarray(x, order="C")

  def accepts(self, dtype_name: str, stored: np.dtype) -> bool:
    """A Python scalar stands for any NumPy dtype of its kind, as in JAX."""
    if self._is_scalar or dtype_name.startswith("Python"):
      return stored.kind.replace("u", "i") == self.dtype.kind.replace("u", "i")
    return dtype_name == self.dtype_name

  def restored(self, data: np.ndarray) -> Any:
    """`data`, as the kind of leaf that this is."""
    x = self._x
    if self._is_scalar:
      return data.item()
    if data.dtype.kind == "V":
      data = data.view(self.dtype)
    elif data.dtype != self.dtype:  # NumPy refuses a scalar that does not fit.
      data = np.array(data.item(), self.dtype)
    if is_key(x):
      return jax.random.wrap_key_data(jax.numpy.asarray(data), dtype=x.dtype)
    if isinstance(x, np.ndarray | np.generic):
      return data if isinstance(x, np.ndarray) else data[()]
    return jnp.asarray(data, self.dtype)
