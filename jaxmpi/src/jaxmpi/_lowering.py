"""Lowers the primitive to a call of its C++ handler."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxmpi import _native
from jaxmpi._primitive import Operation, mpi_effect, mpi_p
from jaxmpi._site import Site


def _lower(
  ctx: mlir.LoweringRuleContext, *args: Any, op: Operation, site: Site
) -> Sequence[Any]:
  if op.handler is None:
    ctx.set_tokens_out(ctx.tokens_in)
    return args
  # A handler gets the first data operand. Others only give the result's shape.
  kept = [0, 1, *range(1 + op.data_operands, len(args))]
  avals: list[Any] = [ctx.avals_in[i] for i in kept]
  in_place = op.in_place and avals[1].shape == ctx.avals_out[1].shape
  rule = jax.ffi.ffi_lowering(
    _native.target(op.handler),
    has_side_effect=True,
    operand_output_aliases={2: 1} if in_place else {},
  )
  fields = jax.tree.leaves(dataclasses.astuple(op))
  spec = [site.comm.slot, site.role, *fields]
  token, *results = rule(
    ctx.replace(avals_in=[avals[0], *avals]),
    ctx.tokens_in.get(mpi_effect),
    *(args[i] for i in kept),
    name=site.name,
    spec=np.array(spec, np.int64),
  )
  ctx.set_tokens_out(mlir.TokenSet({mpi_effect: token}))
  return [token, *results]


def register() -> None:
  mlir.register_lowering(mpi_p, _lower, platform="cpu")
