"""A trace that sees each operation, and hands it on unchanged."""

from typing import Any

from jax.extend import core

from jaxmpi._runtime import jax_internals


class Interceptor(jax_internals.Trace):
  """It has no tracers, so a function runs under it as under its parent."""

  def __init__(self, parent: jax_internals.Trace) -> None:
    super().__init__()
    self.parent_trace = parent
    self.requires_low = parent.requires_low

  def stage_value(self, val: Any) -> Any:
    return self.parent_trace.stage_value(val)

  def process_primitive(
    self, primitive: core.Primitive, args: Any, params: dict[str, Any], /
  ) -> Any:
    with core.set_current_trace(self.parent_trace):
      return primitive.bind(*args, **params)

  def process_call(
    self, primitive: Any, functions: Any, args: Any, params: dict[str, Any]
  ) -> Any:
    """Takes an operation that holds Python functions in place of jaxprs."""
    with core.set_current_trace(self.parent_trace):
      return primitive.bind(*args, subfuns=tuple(functions), **params)

  def process_custom_jvp_call(
    self, primitive: Any, *functions_and_args: Any, **params: Any
  ) -> Any:
    *functions, args = functions_and_args
    return self.process_call(primitive, functions, args, params)

  process_custom_vjp_call = process_shard_map = process_custom_jvp_call
