"""Broadcasts, iotas and random numbers. Only the blocks asked for are made."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxmpi._partition import moves, partitioner
from jaxmpi._partition.labels import labelled
from jaxmpi._partition.layouts import Layout
from jaxmpi._partition.partitioner import Partitioner, Values, bind, rule
from jaxmpi._partition.values import Value, shape_of
from jaxmpi._runtime import jax_internals


def _is_little(eqn: JaxprEqn, args: Values) -> bool:
  size = math.prod(shape_of(eqn.outvars[0].aval))
  return size < partitioner.LARGE and not any(value.is_cut for value in args)


@rule("broadcast_in_dim", "empty", creates=True)
def _broadcast(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values | None:
  if _is_little(eqn, args):
    return None
  shape, dims = eqn.params["shape"], eqn.params.get("broadcast_dimensions", ())
  ins = [
    [d if n == shape[d] else None for d, n in zip(dims, value.shape)]
    for value in args
  ]
  apply = lambda xs, shape: bind(eqn, xs, shape=shape)
  return labelled(
    p, eqn, args, ins, range(len(shape)), apply=apply, creates=True
  )


@rule("iota", creates=True)
def _iota(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values | None:
  if _is_little(eqn, args):
    return None
  aval: Any = eqn.outvars[0].aval
  axis = eqn.params["dimension"]

  def make(layout: Layout) -> Value:
    shape = layout.block_shape(aval.shape, p.rank)
    if not layout.on(axis):
      return Value(aval, bind(eqn, [], shape=shape)[0], layout)
    line = moves.indices(layout.box(aval.shape, p.rank)[axis]).astype(
      aval.dtype
    )
    return Value(aval, lax.broadcast_in_dim(line, shape, [axis]), layout)

  return [Value.unmade(aval, make)]


@rule("iota_2x32_shape", creates=True)
def _counter(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values | None:
  """The high and the low half of each entry's place in the flat array."""
  shape = eqn.params["shape"]

  def halves() -> list[Array]:
    high = low = jnp.zeros(shape, np.uint32)
    for axis in range(len(shape)):
      index = lax.broadcasted_iota(np.uint32, shape, axis)
      upper, lower = map(np.uint32, divmod(math.prod(shape[axis + 1 :]), 2**32))
      low, before = low + index * lower, low
      if math.prod(shape) > 2**32:
        high += index * upper + lax.mulhi(index, lower) + (low < before)
    return [high, low]

  return None if _is_little(eqn, args) else p.inline(halves, [])


@rule("random_bits", creates=True)
def _random_bits(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values | None:
  params = dict(eqn.params)
  if params.pop("out_sharding") is not None or _is_little(eqn, args):
    return None

  def bits(keys: Any) -> Any:
    impl, data = keys.dtype._impl, jax.random.key_data(keys)
    return jax_internals.random_bits_impl_base(impl, data, keys.ndim, **params)

  return p.inline(bits, args)
