"""Lays the leaves of a message side by side, and splits them again.

Each leaf has some leading axes, the same for all, and then its own shape. This
is `lax.concatenate` and `lax.split` of flat leaves, except that the transposes
keep track of which leaves have a symbolic zero for a cotangent.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxmpi._runtime import jax_internals, library

type Shapes = tuple[tuple[int, ...], ...]

_MANY = 8  # XLA compiles a kernel for each leaf. Beyond these, C++ copies them.


def join(leaves: Sequence[Array], shapes: Shapes) -> Array:
  if len(leaves) == 1:
    return _join(*leaves, shapes=shapes)
  return _join_p.bind(*leaves, shapes=shapes)


def split(x: Array, shapes: Shapes) -> Sequence[Array]:
  if len(shapes) == 1:
    return [x.reshape(x.shape[:-1] + shapes[0])]
  return _split_p.bind(x, shapes=shapes)


def _lead(leaf: Any, shapes: Shapes) -> tuple[int, ...]:
  """The leading axes, from the first leaf."""
  return leaf.shape[: leaf.ndim - len(shapes[0])]


def _join(*leaves: Array, shapes: Shapes) -> Array:
  lead = _lead(leaves[0], shapes)
  flat = [x.reshape(*lead, math.prod(its)) for x, its in zip(leaves, shapes)]
  return lax.concatenate(flat, len(lead))


def _split(x: Array, *, shapes: Shapes) -> Sequence[Array]:
  flat = lax.split(x, [*map(math.prod, shapes)], x.ndim - 1)
  return [y.reshape(x.shape[:-1] + its) for y, its in zip(flat, shapes)]


def _joined_aval(first: ShapedArray, *rest: Any, shapes: Shapes) -> ShapedArray:
  size = sum(map(math.prod, shapes))
  return ShapedArray((*_lead(first, shapes), size), first.dtype)


def _split_avals(x: ShapedArray, *, shapes: Shapes) -> list[ShapedArray]:
  return [ShapedArray(x.shape[:-1] + its, x.dtype) for its in shapes]


def _transpose_join(ct: Any, *leaves: Any, shapes: Shapes) -> Sequence[Any]:
  if type(ct) is ad.Zero:
    return [None] * len(leaves)
  if type(ct) is not ad.MaybeZero:
    return split(ct, shapes)
  lives = jnp.unstack(ct.live) if ct.live.ndim else [ct.live] * len(shapes)
  return [
    ad.MaybeZero(leaf, live, ct.scaled)
    for leaf, live in zip(split(ct.value, shapes), lives, strict=True)
  ]


def _transpose_split(
  cts: Sequence[Any], x: Any, *, shapes: Shapes
) -> list[Any]:
  if all(type(ct) is ad.Zero for ct in cts):
    return [None]
  values = [ad.instantiate_zeros(jax_internals.value_of(ct)) for ct in cts]
  ct, lives = join(values, shapes), [*map(jax_internals.live_of, cts)]
  if all(live is None for live in lives):
    return [ct]
  return [ad.MaybeZero(ct, jnp.array([x is None or x for x in lives]))]


def _batch_join(
  axis: Any, leaves: Any, dims: Any, *, shapes: Shapes
) -> tuple[Array, int | None]:
  if all(dim is None for dim in dims):
    return join(leaves, shapes), None
  at_front = functools.partial(batching.bdim_at_front, size=axis.size)
  return join([*map(at_front, leaves, dims)], shapes), 0


def _batch_split(args: Any, dims: Any, *, shapes: Shapes) -> tuple[Any, Any]:
  return split(jnp.moveaxis(args[0], dims[0], 0), shapes), [0] * len(shapes)


def _lower_on_cpu(
  name: str,
  by_xla: Any,
  ctx: mlir.LoweringRuleContext,
  *args: Any,
  **params: Any,
) -> Any:
  avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
  if len(avals) <= 1 + _MANY or jax_internals.itemsize_bits(avals[0].dtype) < 8:
    return by_xla(ctx, *args, **params)
  return jax.ffi.ffi_lowering(library.target(name))(ctx, *args)


_join_p = core.Primitive("mpi_join")
_join_p.def_abstract_eval(_joined_aval)
ad.primitive_jvps[_join_p] = lambda xs, dxs, shapes: (
  join(xs, shapes),
  join([*map(ad.instantiate_zeros, dxs)], shapes),
)
ad.primitive_transposes[_join_p] = _transpose_join
batching.fancy_primitive_batchers[_join_p] = _batch_join

_split_p = core.Primitive("mpi_split")
_split_p.multiple_results = True
_split_p.def_abstract_eval(_split_avals)
ad.primitive_jvps[_split_p] = lambda xs, dxs, shapes: (
  split(xs[0], shapes),
  split(dxs[0], shapes),
)
ad.primitive_transposes[_split_p] = _transpose_split
batching.primitive_batchers[_split_p] = _batch_split

for _primitive, _name, _by_xla in (
  (_join_p, "join", mlir.lower_fun(_join, multiple_results=False)),
  (_split_p, "split", mlir.lower_fun(_split)),
):
  mlir.register_lowering(_primitive, _by_xla)
  _on_cpu = functools.partial(_lower_on_cpu, _name, _by_xla)
  mlir.register_lowering(_primitive, _on_cpu, platform="cpu")
  jax_internals.simple_impl(_primitive)
  ad.takes_maybe_zero.add(_primitive)
