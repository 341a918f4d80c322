"""Lowers the primitive to a call of its C++ handler.

XLA calls it directly on a CPU, and through a host callback on other devices.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxmpi import _jax, _native, _settings, _staging
from jaxmpi._label import label
from jaxmpi._primitive import Operation, mpi_effect, mpi_p
from jaxmpi._site import Site

type Values = Sequence[Any]


def _lower(
  emit: Callable[..., Values],
  ctx: mlir.LoweringRuleContext,
  *args: Any,
  op: Operation,
  site: Site,
) -> Values:
  if op.handler is None:
    ctx.set_tokens_out(ctx.tokens_in)
    return args
  # A handler gets the first data operand. Others only give the result's shape.
  kept = [0, 1, *range(1 + op.data_operands, len(args))]
  avals: list[Any] = [ctx.avals_in[i] for i in kept]
  fields = jax.tree.leaves(dataclasses.astuple(op))
  token, *results = emit(
    ctx.replace(avals_in=[avals[0], *avals]),
    op,
    site,
    label(op, site, avals[1]),
    np.array([site.comm.slot, site.role, *fields], np.int64),
    [ctx.tokens_in.get(mpi_effect), *(args[i] for i in kept)],
  )
  ctx.set_tokens_out(mlir.TokenSet({mpi_effect: token}))
  return [token, *results]


def _direct(
  ctx: Any, op: Any, site: Site, label: str, spec: np.ndarray, args: Values
) -> Values:
  rule = functools.partial(
    jax.ffi.ffi_lowering, _native.target(op.handler), has_side_effect=True
  )
  *tokens, rows = ctx.avals_in[:3]
  if not op.in_place or rows.shape != ctx.avals_out[1].shape:
    return rule()(ctx, *args, label=label, spec=spec)
  # Given a reshaped operand to work on in place, XLA copies it in and out. So
  # it gets the user's shape again, and the reshapes cancel.
  row_shape = rows.shape[-1:] if site.row_shape is None else site.row_shape
  aval = rows.update(shape=(*rows.shape[1:-1], *row_shape))
  token, y = rule(operand_output_aliases={2: 1})(
    ctx.replace(avals_in=[*tokens, aval], avals_out=[tokens[0], aval]),
    *args[:2],
    _jax.lower_reshape(ctx, args[2], aval),
    label=label,
    spec=spec,
  )
  return [token, _jax.lower_reshape(ctx, y, rows)]


def _staged(
  ctx: Any, op: Any, site: Site, label: str, spec: np.ndarray, args: Values
) -> Values:
  ctx = ctx.replace(avals_in=ctx.avals_in[2:], avals_out=ctx.avals_out[1:])
  results, token, _ = mlir.emit_python_callback(
    ctx,
    functools.partial(_staging.run, op.handler, label, spec, ctx.avals_out),
    stablehlo.after_all(args[:2]),
    args[2:],
    ctx.avals_in,
    ctx.avals_out,
    has_side_effect=True,
  )
  return [token, *results]


def register() -> None:
  # A callback has an index in its module, so its lowering cannot be shared.
  mlir.register_lowering(
    mpi_p, functools.partial(_lower, _staged), cacheable=False
  )
  if not _settings.STAGE:
    rule = functools.partial(_lower, _direct)
    mlir.register_lowering(mpi_p, rule, platform="cpu")
