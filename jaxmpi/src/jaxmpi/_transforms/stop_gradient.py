"""Takes a function out of differentiation, messages included.

Each operation that `f` binds gets constant operands. One that communicates,
such as a `jit` or a loop, is also wrapped in a primitive that hides
`always_active`. So no trace cache needs to know about the scope.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxmpi._core.primitive import callers, has_derivative
from jaxmpi._runtime import jax_internals
from jaxmpi._transforms.interception import Interceptor


def stop_gradient[**P, T](f: Callable[P, T]) -> Callable[P, T]:
  """Returns `f`, with no derivative and no derivative messages.

  This covers all that `f` calls or closes over, and must enclose both ends of
  each message. `jax.lax.stop_gradient` zeroes a derivative but still sends it.
  """
  if not callable(f):
    raise TypeError(
      f"jaxmpi.stop_gradient: expected a function, but found "
      f"{type(f).__name__}. For a value, use jax.lax.stop_gradient."
    )

  @functools.wraps(f)
  def stopped(*args: P.args, **kwargs: P.kwargs) -> T:
    with core.take_current_trace() as parent:
      with core.set_current_trace(parent):
        args, kwargs = _constant((args, kwargs))
      with core.set_current_trace(_StopTrace(parent)):
        result = f(*args, **kwargs)
    return _constant(result)

  return stopped


def _constant(tree: Any) -> Any:
  def perturbable(x: Any) -> bool:
    return (
      isinstance(x, jax.core.Tracer)
      and isinstance(x.aval, jax.core.ShapedArray)
      and has_derivative(x)
    )

  if not any(map(perturbable, jax.tree.leaves(tree))):
    return tree
  return jax.tree.map(
    lambda x: jax.lax.stop_gradient(x) if perturbable(x) else x, tree
  )


class _StopTrace(Interceptor):
  def __init__(self, parent: jax_internals.Trace) -> None:
    super().__init__(parent)
    self.requires_low = False

  def process_primitive(
    self, primitive: core.Primitive, args: Any, params: dict[str, Any], /
  ) -> Any:
    bind = functools.partial(primitive.bind, **params)
    with core.set_current_trace(self.parent_trace):
      args = _constant(list(args))
      if primitive in callers or any(
        jax_internals.always_active in jaxpr.effects
        for jaxpr in core.jaxprs_in_params(params)
      ):
        results = _opaque_p.bind(*args, call_jaxpr=jax.make_jaxpr(bind)(*args))
        return results if primitive.multiple_results else results[0]
      return bind(*args)

  def process_custom_jvp_call(
    self, primitive: Any, fun: Any, *rules_and_args: Any, **params: Any
  ) -> Any:
    with core.set_current_trace(self):
      return fun.call_wrapped(*rules_and_args[-1])

  process_custom_vjp_call = process_custom_jvp_call

  def process_shard_map(
    self, primitive: Any, fun: Any, args: Any, **params: Any
  ) -> Any:
    with core.set_current_trace(self.parent_trace):
      return primitive.bind(*_constant(list(args)), subfuns=(fun,), **params)


_opaque_p = core.Primitive("mpi_stop_gradient")
_opaque_p.multiple_results = True


@_opaque_p.def_impl
def _impl(*args: Any, call_jaxpr: core.Jaxpr) -> Any:
  return core.jaxpr_as_fun(call_jaxpr)(*args)


@_opaque_p.def_effectful_abstract_eval
def _abstract_eval(*args: Any, call_jaxpr: core.Jaxpr) -> Any:
  effects = jax_internals.positional_effects(call_jaxpr) - {
    jax_internals.always_active
  }
  return call_jaxpr.out_avals, effects


def _batch(
  axis: Any, args: Sequence[Any], dims: Sequence[Any], call_jaxpr: core.Jaxpr
) -> Any:
  batched, out_dims = jax_internals.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
  return _opaque_p.bind(*args, call_jaxpr=batched), out_dims


ad.primitive_jvps[_opaque_p] = functools.partial(
  jax_internals.zero_jvp, _opaque_p
)
batching.fancy_primitive_batchers[_opaque_p] = _batch
jax_internals.register_call_discharge(_opaque_p)
mlir.register_lowering(
  _opaque_p,
  functools.partial(mlir.core_call_lowering, name="stop_gradient"),
  cacheable=False,
)
