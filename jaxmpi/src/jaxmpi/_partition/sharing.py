"""Gives the shared operands and results of a function of blocks one gradient.

A spec of None says that a value is shared, so the function need not. But it
may, by `from_shared` and `sum_to_shared`. So inside it all values are made
local, and those two calls stand only at its ends.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxmpi._core.primitive import Chain, Operation, RowCounts, mpi_p
from jaxmpi._core.site import Site
from jaxmpi._ops import shared
from jaxmpi._ops.allreduce import Allreduce
from jaxmpi._ops.collective import collective
from jaxmpi._ops.reduction import reduction
from jaxmpi._partition.layouts import LOCAL
from jaxmpi._partition.programs import Program, is_float, merge, opposite, pick
from jaxmpi._runtime.communicators import Communicator, members
from jaxmpi._runtime.wire import Reducer
from jaxmpi._transforms import dataflow, rewriting
from jaxmpi._transforms.dataflow import NONE, Labels

# Where a float comes from, since the last message.
_OPERAND, _CAPTURED, _SUM = (
  "an operand or a message",
  "outside",
  "sum_to_shared",
)


class Unchanged(Operation):
  """In place of `from_shared`, for a value that is local already."""

  handler = None

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(self, ct)


def with_shared_ends(
  site: Site, program: Program, ins: Sequence[bool], outs: Sequence[bool]
) -> Program:
  """`ins` and `outs` say which operands and results are shared."""
  jaxpr = program.jaxpr
  entering = [
    its and is_float(a) for its, a in zip(ins, jaxpr.in_avals, strict=True)
  ]
  if not (any(entering) or any(outs)):
    return program
  origins = _Origins(site, program)
  summed = [
    is_float(aval) and _SUM in labels and _OPERAND not in labels
    for aval, labels in zip(jaxpr.out_avals, origins.results, strict=True)
  ]
  doubtful = [its and not sure for its, sure in zip(outs, summed, strict=True)]
  leaving = [
    its and is_float(a) for its, a in zip(outs, jaxpr.out_avals, strict=True)
  ]
  if not (any(entering) or any(doubtful)):
    return program
  if any(entering) or any(pick(doubtful, leaving)):
    jaxpr = rewriting.within(jaxpr, lambda eqn, _: origins.localized(eqn))
  else:
    leaving = [False] * len(leaving)

  def run(*xs: Any) -> list[Any]:
    chain = Chain(site, lax.create_token())
    if any(entering):
      local = collective(chain, pick(xs, entering), shared.FromShared())
      xs = tuple(merge(entering, local, pick(xs, opposite(entering))))
    ys = core.jaxpr_as_fun(jaxpr)(*xs)
    shared.require_equal(chain, pick(ys, doubtful))
    if any(leaving):
      once = [
        jnp.zeros_like(y) if site.comm.rank else y for y in pick(ys, leaving)
      ]
      once = reduction(chain, once, shared.SumToShared(Reducer.SUM))
      ys = merge(leaving, once, pick(ys, opposite(leaving)))
    return list(ys)

  return Program(
    jax.make_jaxpr(run)(*jaxpr.in_avals), program.ins, program.outs
  )


class _Origins:
  def __init__(self, site: Site, program: Program) -> None:
    self._site, self._ranks = site, members(site.comm)
    self._shared_from: dict[int, Labels] = {}
    inputs = [
      frozenset({_CAPTURED if layout == LOCAL else _OPERAND})
      if is_float(aval)
      else NONE
      for aval, layout in zip(program.jaxpr.in_avals, program.ins, strict=True)
    ]
    self.results = dataflow.follow(program.jaxpr, inputs, self._rule)

  def _rule(
    self, path: Any, eqn: core.JaxprEqn, operands: Sequence[Labels]
  ) -> Sequence[Labels]:
    labels = NONE.union(*operands)
    if "site" in eqn.params:
      op = eqn.params.get("op")
      if isinstance(op, shared.FromShared):
        self._shared_from[id(eqn)] = (
          self._shared_from.get(id(eqn), NONE) | labels
        )
      over_all = isinstance(op, shared.SumToShared) and (
        members(eqn.params["site"].comm) >= self._ranks
      )
      labels = frozenset({_SUM if over_all else _OPERAND})
    return [labels if is_float(v.aval) else NONE for v in eqn.outvars]

  def localized(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
    site = self._site
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
      if any(map(_changed, core.jaxprs_in_params(eqn.params))):
        expected = "sum_to_shared and from_shared outside custom rules"
        advice = "Use allreduce there, and in the rule."
        raise NotImplementedError(
          site.fault(expected, "one in such a function", advice)
        )
    # What is shared with ranks outside the specs stays so.
    if (
      eqn.primitive is not mpi_p
      or members(eqn.params["site"].comm) - self._ranks
    ):
      return eqn
    op: Operation = eqn.params["op"]
    origins = self._shared_from.get(id(eqn), NONE)
    if isinstance(op, shared.SumToShared):
      op = _Summed(op.reducer)
    elif _CAPTURED in origins and origins != {_CAPTURED}:
      expected = (
        "from_shared of a value from outside on_global, or of one from inside"
      )
      advice = (
        "Pass the outer value to on_global and on_blocks, with the spec None."
      )
      raise ValueError(site.fault(expected, "one of both", advice))
    elif origins - {_CAPTURED}:
      op = Unchanged()
    return eqn.replace(params=eqn.params | {"op": op})


class _Summed(Allreduce):
  """In place of `sum_to_shared`."""

  handler = "Allreduce"


def _changed(jaxpr: core.Jaxpr) -> bool:
  return any(
    isinstance(eqn.params.get("op"), _Summed | Unchanged)
    or any(map(_changed, core.jaxprs_in_params(eqn.params)))
    for eqn in jaxpr.eqns
  )
