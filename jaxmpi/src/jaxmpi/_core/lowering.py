"""Lowers the primitive to a call of its C++ handler.

XLA calls it directly on a CPU, and through a host callback on other devices.
Either way it gets the same operands, and the same attributes by name.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxmpi._core import kept_operands, staging
from jaxmpi._core.extras import Extras
from jaxmpi._core.primitive import Operation, mpi_effect, mpi_p
from jaxmpi._core.site import Site
from jaxmpi._core.staging import Attributes
from jaxmpi._runtime import jax_internals, library
from jaxmpi._runtime.wire import Form

type Values = Sequence[Any]
type Signer = Callable[[Operation, Site, ShapedArray], tuple[str, int]]


def register(sign: Signer, *, stage_on_cpu: bool) -> None:
  """`sign` gives the signature that a call carries for the checks in C++."""
  # A callback has an index in its module, so its lowering cannot be shared.
  mlir.register_lowering(
    mpi_p, functools.partial(_lower, _staged, sign), cacheable=False
  )
  if not stage_on_cpu:
    rule = functools.partial(_lower, _direct, sign)
    mlir.register_lowering(mpi_p, rule, platform="cpu")


def _lower(
  emit: Callable[..., Values],
  sign: Signer,
  ctx: mlir.LoweringRuleContext,
  *args: Any,
  op: Operation,
  site: Site,
  extras: Extras,
) -> Values:
  if op.handler is None:
    ctx.set_tokens_out(ctx.tokens_in)
    return extras.operands(args)[0]
  avals: Any = ctx.avals_in
  token, *results = emit(
    ctx.replace(avals_in=[avals[0], *avals]),
    op,
    site,
    extras,
    _attributes(sign, op, op.handler, site, extras, avals[1:]),
    [ctx.tokens_in.get(mpi_effect), *args],
  )
  ctx.set_tokens_out(mlir.TokenSet({mpi_effect: token}))
  return [token, *results]


def _attributes(
  sign: Signer,
  op: Operation,
  handler: str,
  site: Site,
  extras: Extras,
  operands: Values,
) -> Attributes:
  """What every handler takes, and the fields that this one asks for."""
  text, digest = sign(op, site, operands[0])
  form = Form(
    comm=site.comm.id,
    size=site.comm.size,
    rank=-1 if op.symmetric else site.comm.rank,
    role=site.role,
    inputs=op.data_operands + op.index_operands,
    outputs=op.data_results,
    digest=digest,
    collective=op.collective,
    follows=extras.follows,
    numbered=extras.numbered,
    sends_flags=op.sends_flags,
  )
  # Without a pytree to describe, a row is one leaf.
  leaves = site.contents.sizes or operands[0].shape[-1:]
  common = {
    "name": site.name,
    "source": site.source,
    "signature": text,
    "form": (*form, *leaves * extras.marked),
  }
  signed: Attributes = {}
  if contents := op.second_contents():
    last = operands[op.data_operands - 1]
    text, digest = sign(op, site._replace(contents=contents), last)
    signed = {"second_signature": text, "second_digest": digest}
  fields = {
    name: signed[name] if name in signed else getattr(op, name)
    for name in library.parameters[handler]
  }
  return {name: _encode(value) for name, value in (common | fields).items()}


def _encode(value: Any) -> Any:
  if isinstance(value, str):
    return value.encode(errors="backslashreplace").decode()
  if isinstance(value, tuple):
    return np.array(value, np.int64)
  return value if isinstance(value, bool) else np.int64(value)


def _direct(
  ctx: Any,
  op: Any,
  site: Site,
  extras: Extras,
  attributes: Attributes,
  args: Values,
) -> Values:
  rule = functools.partial(
    jax.ffi.ffi_lowering, library.target(op.handler), has_side_effect=True
  )
  *tokens, x = ctx.avals_in[:3]
  if not op.in_place or x.shape != ctx.avals_out[1].shape:
    return rule()(ctx, *args, **attributes)
  # Given a reshaped operand to work on in place, XLA copies it in and out. So
  # it gets the user's shape again, and the reshapes cancel.
  shapes = op.row_shapes(site.contents)
  end = 2 + len(shapes)
  rows = ctx.avals_in[2:end]
  avals = [
    x.update(
      shape=(*x.shape[1:-1], *(x.shape[-1:] if shape is None else shape))
    )
    for x, shape in zip(rows, shapes, strict=True)
  ]
  reshape = functools.partial(jax_internals.lower_reshape, ctx)
  aliases = {i: i - 1 for i in range(2, end)}
  # Marks need the row, which a handler finds in this shape only if aliased.
  if not extras.marked and all(map(kept_operands.is_one, args[2:end])):
    aliases = {}
  token, *results = rule(operand_output_aliases=aliases)(
    ctx.replace(
      avals_in=[*tokens, *avals, *ctx.avals_in[end:]],
      avals_out=[tokens[0], *avals, *ctx.avals_out[end - 1 :]],
    ),
    *args[:2],
    *map(reshape, args[2:end], avals),
    *args[end:],
    **attributes,
  )
  return [token, *map(reshape, results, rows), *results[len(rows) :]]


def _staged(
  ctx: Any,
  op: Any,
  site: Site,
  extras: Extras,
  attributes: Attributes,
  args: Values,
) -> Values:
  ctx = ctx.replace(avals_in=ctx.avals_in[2:], avals_out=ctx.avals_out[1:])
  results, token, _ = mlir.emit_python_callback(
    ctx,
    functools.partial(staging.run, op.handler, attributes, ctx.avals_out),
    stablehlo.after_all(args[:2]),
    args[2:],
    ctx.avals_in,
    ctx.avals_out,
    has_side_effect=True,
  )
  return [token, *results]
