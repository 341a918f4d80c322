"""Finds the large operands that a program's caller keeps.

A call cannot work in place on those. Asked to, XLA first copies them to fresh
small pages, which is slower than the handler's own copy to huge ones.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import jit_p
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from jaxmpi._core.primitive import mpi_p
from jaxmpi._runtime import jax_internals

_LEAST_ELEMENTS = 1 << 19  # Fewer seldom fill a huge page.
_DONATED = "jax.buffer_donor", "tf.aliasing_output"


def is_one(value: Any) -> bool:
  return _is_large(value) and _is_kept(value)


def _is_large(value: Any) -> bool:
  return (
    isinstance(value, ir.Value)
    and isinstance(value.type, ir.RankedTensorType)
    and math.prod(value.type.shape) >= _LEAST_ELEMENTS
  )


def _is_kept(value: Any) -> bool:
  """Whether it is an argument that is not donated, or a reshape of one."""
  while isinstance(value.owner, stablehlo.ReshapeOp):
    value = value.owner.operand
  function = isinstance(value.owner, ir.Block) and value.owner.owner
  if not isinstance(function, func.FuncOp) or function.name.value != "main":
    return False
  attributes: Any = function.arg_attrs
  its = attributes[ir.BlockArgument(value).arg_number]
  return not any(name in its for name in _DONATED)


def register() -> None:
  rule = functools.partial(_lower_jit, jax_internals.lowerings[jit_p].rule)
  mlir.register_lowering(jit_p, rule, cacheable=False)


def _lower_jit(
  jaxs_rule: Callable[..., Any], ctx: Any, *args: Any, **params: Any
) -> Any:
  """Lowers the `jit` of `dispatch.run` inline, to show it such an operand."""
  body = params["jaxpr"]
  if (
    params["name"] == "mpi"
    and any(eqn.primitive is mpi_p for eqn in body.eqns)
    and any(map(is_one, args))
  ):
    return mlir.lower_fun(core.jaxpr_as_fun(body))(ctx, *args)
  return jaxs_rule(ctx, *args, **params)
