"""Joins the leaves of a message along their last axis, and splits them again.

These are `lax.concatenate` and `lax.split`, except that their transposes keep
track of which leaves have a symbolic zero for a cotangent.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxmpi._runtime import jax_internals

type Sizes = tuple[int, ...]


def join(columns: Sequence[Array]) -> Array:
  return columns[0] if len(columns) == 1 else _join_p.bind(*columns)


def split(x: Array, sizes: Sequence[int]) -> Sequence[Array]:
  return [x] if len(sizes) == 1 else _split_p.bind(x, sizes=tuple(sizes))


def _join(*columns: Array) -> Array:
  return lax.concatenate(columns, columns[0].ndim - 1)


def _split(x: Array, *, sizes: Sizes) -> Sequence[Array]:
  return lax.split(x, sizes, x.ndim - 1)


def _with_size(x: ShapedArray, size: int) -> ShapedArray:
  return x.update(shape=(*x.shape[:-1], size))


def _transpose_join(ct: Any, *columns: Any) -> Sequence[Any]:
  if type(ct) is ad.Zero:
    return [None] * len(columns)
  avals = [x.aval if ad.is_undefined_primal(x) else x for x in columns]
  sizes = [aval.shape[-1] for aval in avals]
  if type(ct) is not ad.MaybeZero:
    return split(ct, sizes)
  lives = jnp.unstack(ct.live) if ct.live.ndim else [ct.live] * len(sizes)
  return [
    ad.MaybeZero(column, live, ct.scaled)
    for column, live in zip(split(ct.value, sizes), lives, strict=True)
  ]


def _transpose_split(cts: Sequence[Any], x: Any, *, sizes: Sizes) -> list[Any]:
  if all(type(ct) is ad.Zero for ct in cts):
    return [None]
  ct = join([ad.instantiate_zeros(jax_internals.value_of(ct)) for ct in cts])
  lives = [jax_internals.live_of(ct) for ct in cts]
  if all(live is None for live in lives):
    return [ct]
  return [ad.MaybeZero(ct, jnp.array([x is None or x for x in lives]))]


def _batch_join(axis: Any, columns: Any, dims: Any) -> tuple[Array, int | None]:
  if all(dim is None for dim in dims):
    return join(columns), None
  at_front = functools.partial(batching.bdim_at_front, size=axis.size)
  return join([*map(at_front, columns, dims)]), 0


def _batch_split(args: Any, dims: Any, *, sizes: Sizes) -> tuple[Any, Any]:
  return split(jnp.moveaxis(args[0], dims[0], 0), sizes), [0] * len(sizes)


_join_p = core.Primitive("mpi_join")
_join_p.def_abstract_eval(
  lambda *xs: _with_size(xs[0], sum(x.shape[-1] for x in xs))
)
ad.primitive_jvps[_join_p] = lambda xs, dxs: (
  join(xs),
  join([*map(ad.instantiate_zeros, dxs)]),
)
ad.primitive_transposes[_join_p] = _transpose_join
batching.fancy_primitive_batchers[_join_p] = _batch_join
mlir.register_lowering(_join_p, mlir.lower_fun(_join, multiple_results=False))

_split_p = core.Primitive("mpi_split")
_split_p.multiple_results = True
_split_p.def_abstract_eval(lambda x, sizes: [_with_size(x, n) for n in sizes])
ad.primitive_jvps[_split_p] = lambda xs, dxs, sizes: (
  split(xs[0], sizes),
  split(dxs[0], sizes),
)
ad.primitive_transposes[_split_p] = _transpose_split
batching.primitive_batchers[_split_p] = _batch_split
mlir.register_lowering(_split_p, mlir.lower_fun(_split))

for _primitive in (_join_p, _split_p):
  jax_internals.simple_impl(_primitive)
  ad.takes_maybe_zero.add(_primitive)
