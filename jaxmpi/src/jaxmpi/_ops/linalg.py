"""Dot products and norms of vectors that are spread over ranks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Chain, Token
from jaxmpi._core.site import call_site
from jaxmpi._ops import reducers
from jaxmpi._ops.allreduce import Allreduce
from jaxmpi._ops.reduction import reduction
from jaxmpi._runtime.wire import Reducer


def vdot(
  a: PyTree,
  b: PyTree,
  *,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """The sum of `jnp.vdot(a, b)` over all leaves and all ranks, on every rank.

  `a` and `b` match on each rank. Ranks may differ in their trees and sizes, and
  must agree on whether the result is an integer, real or complex.

  Adjoint: that of `allreduce`, which does the sum.
  """
  return run(call_site("vdot", comm), token, _vdot, a, b)


def norm(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """The Euclidean norm over all leaves and all ranks, on every rank.

  Ranks may differ in their trees and sizes. At zero its derivative is zero.

  Adjoint: that of `allreduce`, which does the sum.
  """
  return run(call_site("norm", comm), token, _norm, x)


def _vdot(chain: Chain, a: PyTree, b: PyTree) -> Array:
  xs, ys = jax.tree.leaves(a), jax.tree.leaves(b)
  tree: object = jax.tree.structure(a)
  other: object = jax.tree.structure(b)
  if tree != other:
    raise ValueError(chain.site.fault(f"b to be a {tree}, as a is", other))
  if (sizes := [x.size for x in xs]) != (found := [y.size for y in ys]):
    expected = f"b's leaves to have the sizes of a's, {sizes}"
    raise ValueError(chain.site.fault(expected, found))
  dtype = _dtype(chain, xs + ys)
  return _total(chain, xs, ys, dtype, real=False).astype(dtype)


def _norm(chain: Chain, x: PyTree) -> Array:
  xs = jax.tree.leaves(x)
  dtype = jnp.result_type(_dtype(chain, xs), 1.0)
  square = _total(chain, xs, xs, dtype, real=True)
  root = jnp.sqrt(jnp.where(square == 0, 1, square))
  return jnp.where(square == 0, 0, root).astype(jnp.finfo(dtype).dtype)


def _dtype(chain: Chain, leaves: list[Array]) -> Any:
  reducers.check_dtypes(chain.site, Reducer.SUM, leaves)
  dtypes = [x.dtype for x in leaves if x.dtype != jax.dtypes.float0]
  return jnp.result_type(*dtypes) if dtypes else jnp.result_type(float)


def _total(
  chain: Chain, xs: list[Array], ys: list[Array], dtype: Any, real: bool
) -> Array:
  # Squares soon overflow half precision.
  dtype = reducers.wire_dtype(Reducer.SUM, dtype)
  local = jnp.zeros((), dtype)
  for x, y in zip(xs, ys, strict=True):
    if jax.dtypes.float0 not in (x.dtype, y.dtype):
      local += jnp.vdot(x.astype(dtype), y.astype(dtype))
  local = local.real if real else local
  # The widest dtype of its kind, so that ranks may differ in precision.
  widest = jnp.result_type(
    {"f": float, "c": complex}.get(local.dtype.kind, int)
  )
  return reduction(chain, local.astype(widest), Allreduce(Reducer.SUM))
