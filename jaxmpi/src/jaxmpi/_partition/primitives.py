"""What can be told of any primitive, another library's included."""

import functools
import inspect

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching

from jaxmpi._partition.values import shape_of
from jaxmpi._runtime import jax_internals

_ELEMENTWISE = """
  add_any clamp convert_element_type name select_n sharding_constraint
  stop_gradient
""".split()
# On floats, these give the same bits however XLA fuses them. A product does
# not, as it may become part of a fused multiply-add.
_EXACT = """
  abs add add_any broadcast_in_dim concatenate conj convert_element_type copy
  dynamic_slice dynamic_update_slice eq gather ge gt imag is_finite le lt max
  min ne neg real reduce_max reduce_min reshape select_n sign slice squeeze
  stop_gradient sub transpose
""".split()


def is_elementwise(eqn: core.JaxprEqn) -> bool:
  """Most such primitives show it by their batching rule."""
  batcher = batching.fancy_primitive_batchers.get(eqn.primitive)
  if eqn.primitive.name not in _ELEMENTWISE and getattr(
    batcher, "func", None
  ) not in (jax_internals.vectorized_batcher, jax_internals.broadcast_batcher):
    return False
  if eqn.effects or not eqn.outvars:
    return False
  shape, *others = [shape_of(v.aval) for v in eqn.outvars]
  shapes = [shape_of(v.aval) for v in eqn.invars]
  return (
    all(other == shape for other in others)
    and all(
      not s
      or (len(s) == len(shape) and all(n in (1, m) for n, m in zip(s, shape)))
      for s in shapes
    )
    and any(len(s) == len(shape) for s in shapes)
  )


def is_exact(eqn: core.JaxprEqn) -> bool:
  """Whether ranks that give it the same bits get the same bits."""
  dtypes = [getattr(v.aval, "dtype", bool) for v in (*eqn.invars, *eqn.outvars)]
  return eqn.primitive.name in _EXACT or not any(
    jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes
  )


def definition(eqn: core.JaxprEqn) -> core.Jaxpr | None:
  """What it lowers to, if that is a JAX function on every platform."""
  primitive = eqn.primitive
  lowering = getattr(jax_internals.lowerings.get(primitive), "rule", None)
  if getattr(lowering, "__qualname__", "") != "lower_fun.<locals>.f_lowered":
    return None
  if any(
    primitive in rules for rules in jax_internals.platform_lowerings.values()
  ):
    return None
  f = inspect.getclosurevars(lowering).nonlocals["fun"]  # type: ignore[arg-type]
  avals = [v.aval for v in eqn.invars]
  jaxpr: core.Jaxpr = jax.make_jaxpr(functools.partial(f, **eqn.params))(*avals)
  return None if any(e.primitive is primitive for e in jaxpr.eqns) else jaxpr
