"""From a public function to its operations, through one cached `jit`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmpi._core.packing import PyTree, strong
from jaxmpi._core.primitive import Chain, Token
from jaxmpi._core.site import Site
from jaxmpi._runtime.communicators import Communicator


def run(
  site: Site,
  token: Token | None,
  body: Callable[..., PyTree],
  *args: PyTree,
  **static: Hashable,
) -> Any:
  """Calls `body(chain, *args, **static)`, traced once for each signature.

  Returns its result, paired with a new token if one was given. All of `body`
  is traced before any of it runs, so an error in it leaves no message sent.
  """
  try:
    jitted = site.comm.cache.get("jit") or _new_jit(site.comm)
    return jitted((site, body, *static.items()), token, *args)
  except TypeError:
    check_arrays(site, args)
    _check_token(site, token)
    raise


def mpi(key: tuple[Any, ...], token: Token | None, *args: PyTree) -> Any:
  site, body, *static = key
  _check_token(site, token)
  chain = Chain(site, jax.lax.create_token() if token is None else token)
  result = body(chain, *jax.tree.map(_as_array, args), **dict(static))
  return result if token is None else (result, chain.token)


def _new_jit(comm: Communicator) -> Callable[..., Any]:
  """JAX keeps its programs as long as the function, so each has its own."""
  own = functools.wraps(mpi)(lambda key, token, *args: mpi(key, token, *args))
  jitted = comm.cache["jit"] = jax.jit(own, static_argnums=0, inline=True)
  return jitted


def _as_array(x: Any) -> Any:
  # A leaf can be a Python scalar under jax.disable_jit.
  if getattr(x, "dtype", None) == jax.dtypes.float0:
    return x
  return strong(x if isinstance(x, jax.core.Tracer) else jax.numpy.asarray(x))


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
