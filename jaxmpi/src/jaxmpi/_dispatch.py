"""From a public function to its operations, through one cached `jit`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmpi import _lowering
from jaxmpi._packing import Packed, PyTree, strong, whole_bytes
from jaxmpi._primitive import Chain, Operation, Token
from jaxmpi._site import Site

_lowering.register()


def run(
  site: Site,
  token: Token | None,
  body: Callable[..., PyTree],
  static: tuple[Hashable, ...],
  *args: PyTree,
) -> Any:
  """Calls `body(chain, *static, *args)`, traced once for each signature.

  Returns its result, paired with a new token if one was given. All of `body`
  is traced before any of it runs, so an error in it leaves no message sent.
  """
  try:
    return _jitted((site, body, static), token, *args)
  except TypeError:
    check_arrays(site, args)
    _check_token(site, token)
    raise


def mpi(key: tuple[Any, ...], token: Token | None, *args: PyTree) -> Any:
  site, body, static = key
  _check_token(site, token)
  chain = Chain(site, jax.lax.create_token() if token is None else token)
  result = body(chain, *static, *jax.tree.map(_as_array, args))
  return result if token is None else (result, chain.token)


_jitted = jax.jit(mpi, static_argnums=0, inline=True)


def _as_array(x: Any) -> Any:
  # A leaf can be a Python scalar under jax.disable_jit.
  if getattr(x, "dtype", None) == jax.dtypes.float0:
    return x
  return strong(jax.numpy.asarray(x))


def check_arrays(site: Site, tree: PyTree) -> None:
  for leaf in jax.tree.leaves(tree):
    if not core.valid_jaxtype(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
      found = type(leaf).__name__
      if isinstance(leaf, np.ndarray):
        found = f"an array of {leaf.dtype}"
      raise TypeError(site.fault("a pytree of JAX's arrays", found)) from None


def _check_token(site: Site, token: Any) -> None:
  if token is not None and not (
    core.valid_jaxtype(token)
    and isinstance(jax.typeof(token), core.AbstractToken)
  ):
    expected = "a token from jax.lax.create_token"
    raise TypeError(site.fault(expected, repr(token))) from None


def without_result(returned: Any) -> Token | None:
  """What a call whose result is None returns: its token, if it took one."""
  return None if returned is None else returned[1]


def collective(
  chain: Chain,
  op: Operation,
  split: bool,
  stack: bool,
  x: PyTree,
  wire: Callable[[np.dtype], np.dtype] = whole_bytes,
) -> PyTree:
  """Applies a collective to a pytree. A rank that gets no rows gets `x`.

  Args:
    split: whether the leaves of `x` have a row for each rank.
    stack: whether those of the result do.
  """
  size = chain.comm.size
  if split:
    chain.site.check_rows(x, size, "a row for each rank")
  chain.site = chain.site.carrying(x, split)
  gives, gets = op.rows(chain.comm)
  packed = Packed(x, size if split else None, wire)
  results = []
  for buffer, shape in zip(packed.buffers, packed.row_shapes, strict=True):
    chain.site = chain.site._replace(row_shape=shape)
    results.append(chain(op, buffer[:gives]))
  return packed.unpack(results, size if stack else None) if gets else x
