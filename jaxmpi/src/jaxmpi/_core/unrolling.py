"""Lowers a short loop around a message with two steps in each iteration.

XLA keeps a loop's state in one buffer. If a step reads its state while it
writes the next, as `sendrecv` does, XLA copies it once for each step. In two
steps, two buffers take turns and nothing is copied.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import jit_p, scan_p, while_p
from jax.interpreters import mlir

from jaxmpi._core.primitive import mpi_effect, mpi_p
from jaxmpi._runtime import jax_internals

type Rule = Callable[..., Any]

_MOST_EQUATIONS = 200  # A longer step hides the copy, and is slow to compile.
_VIEWS = lax.reshape_p, lax.broadcast_in_dim_p, lax.squeeze_p


def register() -> None:
  for primitive, lower in (scan_p, _lower_scan), (while_p, _lower_while):
    entry = jax_internals.lowerings[primitive]
    rule = functools.partial(lower, entry.rule)
    mlir.register_lowering(primitive, rule, inline=entry.inline)


def _lower_scan(jaxs_rule: Rule, *args: Any, **params: Any) -> Any:
  step = params["jaxpr"]
  if mpi_effect in step.effects and params["unroll"] == 1:
    consts, carry, _ = map(len, params["ft_in"].unpack())
    state = [*step.invars[consts : consts + carry], *step.outvars[:carry]]
    if params["length"] > 3 and _is_short(step) and _sends(step, state):
      params["unroll"] = 2
  return jaxs_rule(*args, **params)


def _lower_while(jaxs_rule: Rule, ctx: Any, *args: Any, **params: Any) -> Any:
  """Takes pairs of steps while two remain. The loop itself takes the last.

  That needs a predicate whose next value is known before a step has run. A
  `cond` around the second step would need none, but XLA copies its result.
  """
  test, step = params["cond_jaxpr"], params["body_jaxpr"]
  split = params["cond_nconsts"]
  consts = split + params["body_nconsts"]
  state = [*step.invars[consts - split :], *step.outvars]
  if not (
    mpi_effect in step.effects
    and _is_short(step)
    and _sends(step, state)
    and (strides := _strides(test, step))
  ):
    return jaxs_rule(ctx, *args, **params)

  def in_pairs(*args: Any) -> Any:
    goes_on = functools.partial(core.jaxpr_as_fun(test), *args[:split])
    advance = functools.partial(core.jaxpr_as_fun(step), *args[split:consts])

    def two_remain(now: list[Any]) -> Any:
      ahead = [x + strides[i] if i in strides else x for i, x in enumerate(now)]
      return goes_on(*now)[0] & goes_on(*ahead)[0]

    twice = lambda now: advance(*advance(*now))
    return lax.while_loop(two_remain, twice, list(args[consts:]))

  pairs = ctx.replace()
  nearly = mlir.lower_fun(in_pairs)(pairs, *args)
  rest = ctx.replace(tokens_in=pairs.tokens_out)
  results = jaxs_rule(rest, *args[:consts], *nearly, **params)
  ctx.set_tokens_out(rest.tokens_out)
  return results


def _strides(test: core.Jaxpr, step: core.Jaxpr) -> dict[int, Any]:
  """What a step adds to each counter, if nothing else can end the loop."""
  if test.effects or test.out_avals[0].shape or not _is_short(test):
    return {}
  read = {id(v) for eqn in test.eqns for v in eqn.invars}
  read.add(id(test.outvars[0]))
  sums = {
    id(eqn.outvars[0]): eqn.invars
    for eqn in step.eqns
    if eqn.primitive is lax.add_p
  }
  count, strides = len(step.outvars), {}
  state = zip(test.invars[-count:], step.invars[-count:], step.outvars)
  for i, (tested, old, new) in enumerate(state):
    if id(tested) not in read or new is old:
      continue
    start, stride = sums.get(id(new), (None, None))
    # Floats could round in one way here, and in another way in the step.
    if not (
      start is old
      and isinstance(stride, core.Literal)
      and jnp.issubdtype(jnp.result_type(stride.val), jnp.integer)
    ):
      return {}
    strides[i] = stride.val
  return strides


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
