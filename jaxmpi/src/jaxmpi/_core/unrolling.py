"""Lowers a short loop around a message with two steps in each iteration.

XLA keeps a loop's state in one buffer. If a step reads its state while it
writes the next, as `sendrecv` does, XLA copies it once for each step. In two
steps, two buffers take turns and nothing is copied.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax import lax
from jax.extend import core
from jax.extend.core.primitives import jit_p, scan_p, while_p
from jax.interpreters import mlir

from jaxmpi._core.primitive import mpi_effect, mpi_p
from jaxmpi._runtime import jax_internals

_MOST_EQUATIONS = 200  # A longer step hides the copy, and is slow to compile.
_VIEWS = lax.reshape_p, lax.broadcast_in_dim_p, lax.squeeze_p


def register() -> None:
  entry = jax_internals.lowerings[scan_p]
  rule = functools.partial(_lower, entry.rule)
  mlir.register_lowering(scan_p, rule, inline=entry.inline)


def _lower(jaxs_rule: Callable[..., Any], *args: Any, **params: Any) -> Any:
  step = params["jaxpr"]
  if mpi_effect in step.effects and params["unroll"] == 1:
    consts, carry, _ = map(len, params["ft_in"].unpack())
    state = [*step.invars[consts : consts + carry], *step.outvars[:carry]]
    if params["length"] > 3 and _is_short(step) and _sends(step, state):
      params["unroll"] = 2
  return jaxs_rule(*args, **params)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
  for eqn in jaxpr.eqns:
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params):
      yield from _equations(inner)


def _is_short(step: core.Jaxpr) -> bool:
  return all(
    count < _MOST_EQUATIONS and eqn.primitive not in (scan_p, while_p)
    for count, eqn in enumerate(_equations(step))
  )


def _sends(jaxpr: core.Jaxpr, state: list[Any]) -> bool:
  """Whether a call takes or gives one of `state`, or a reshape of it."""
  same = set(map(id, state))
  views = [eqn for eqn in jaxpr.eqns if eqn.primitive in _VIEWS]
  for eqn in views + views[::-1]:
    pair: list[Any] = [eqn.invars[0], eqn.outvars[0]]
    if pair[0].aval.size == pair[1].aval.size and same & set(map(id, pair)):
      same.update(map(id, pair))
  for eqn in jaxpr.eqns:
    ends = [id(v) in same for v in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive is mpi_p and any(ends[1:]):
      return True
    if eqn.primitive is jit_p and any(ends):
      inner = eqn.params["jaxpr"]
      inside = zip([*inner.invars, *inner.outvars], ends, strict=True)
      if _sends(inner, [v for v, its in inside if its]):
        return True
  return False
