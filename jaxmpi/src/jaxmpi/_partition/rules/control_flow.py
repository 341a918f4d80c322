"""Calls, branches and loops."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import JaxprEqn

from jaxmpi._core.packing import strong
from jaxmpi._core.primitive import mpi_effect
from jaxmpi._partition import moves, partitioner, primitives
from jaxmpi._partition.labels import axes, choose, layout_for, operand
from jaxmpi._partition.layouts import SHARED, Layout
from jaxmpi._partition.partitioner import Partitioner, Values, rule
from jaxmpi._partition.rules.independent import barrier
from jaxmpi._partition.values import State, Value, shape_of

type States = list[State]


@rule(
  "closed_call",
  "composite",
  "custom_jvp_call",
  "custom_vjp_call",
  "eval_jaxpr",
  "jit",
  "remat2",
  "xla_metadata_call",
  calls=True,
)
def _call(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
    args = barrier(p, eqn, args) or args
  return p.evaluate(next(core.jaxprs_in_params(eqn.params)), args)


def _strong(x: Any) -> Any:
  return strong(x) if hasattr(jax.typeof(x), "weak_type") else x


def _blocks(p: Partitioner, values: Values, states: States) -> list[Array]:
  return [
    _strong(p.at(value, state.layout or SHARED))
    for value, state in zip(values, states, strict=True)
  ]


def _values(
  avals: Sequence[Any], xs: Sequence[Any], states: States
) -> list[Value]:
  def value(aval: Any, x: Any, state: State) -> Value:
    if state.layout is not None:
      return Value(aval, x, state.layout, exact=state.exact)
    # The trace will be thrown away. It only shows what the value is used for.
    zeros = lambda layout: Value(aval, jnp.zeros(aval.shape, aval.dtype))
    unmade = Value.unmade(aval, zeros)
    unmade.exact = state.exact
    return unmade

  return [value(*parts) for parts in zip(avals, xs, states, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Traced:
  found: States  # Of its results.
  jaxpr: core.Jaxpr  # It returns them only if they fit what was wanted.

  def __call__(self, *xs: Any) -> list[Any]:
    results: list[Any] = core.jaxpr_as_fun(self.jaxpr)(*xs)
    return results

  @property
  def communicates(self) -> bool:
    return mpi_effect in self.jaxpr.effects


def _trace(
  p: Partitioner,
  jaxpr: core.Jaxpr,
  consts: Values,
  states: States,
  wanted: States,
) -> _Traced:
  """Partitions a body. It takes `consts`, and then values in `states`."""
  avals = jaxpr.in_avals[len(consts) :]
  found: list[State] = []

  def body(*xs: Any) -> list[Array]:
    results = p.evaluate(jaxpr, [*consts, *_values(avals, xs, states)])
    found.extend(value.state for value in results)
    fit = all(
      w.layout and w.layout == w.join(f).layout
      for w, f in zip(wanted, found, strict=True)
    )
    return _blocks(p, results, wanted) if fit else []

  blocks = [p.block_aval(a, s.layout or SHARED) for a, s in zip(avals, states)]
  blocks = [
    a.update(weak_type=False) if hasattr(a, "weak_type") else a for a in blocks
  ]
  return _Traced(found, jax.make_jaxpr(body)(*blocks))


def _settled(
  p: Partitioner,
  eqn: JaxprEqn,
  args: Values,
  states: States,
  attempt: Callable[[States], list[_Traced]],
) -> tuple[States, list[_Traced]]:
  """Finds states for the results of `eqn` that fit all that its bodies give."""
  key = id(eqn), *(value.state for value in args)
  states, mark = p.memo.get(key, (eqn, states))[1], len(p.gathers)
  shapes = [shape_of(v.aval) for v in eqn.outvars]
  while True:
    del p.gathers[mark:]
    bodies, joined = attempt(states), states
    for body in bodies:
      joined = [*map(State.join, joined, body.found)]
    if joined == states:
      if all(state.layout for state in states):
        p.memo[key] = eqn, states
        return states, bodies
      joined = [
        s._replace(layout=s.layout or p.guess(n))
        for s, n in zip(states, shapes)
      ]
    states = joined


def _first_states(avals: Sequence[Any]) -> States:
  """A scalar can only be shared, which saves a trace."""
  return [State(None if shape_of(aval) else SHARED) for aval in avals]


def _results(
  eqn: JaxprEqn, ys: Sequence[Any], states: States, exact: bool = True
) -> list[Value]:
  states = [state._replace(exact=state.exact and exact) for state in states]
  return _values([v.aval for v in eqn.outvars], ys, states)


def _must_agree(states: States, bodies: Sequence[_Traced]) -> bool:
  """Whether harm is done if rounding makes ranks choose differently."""
  return any(body.communicates for body in bodies) or any(
    state.layout and state.layout.cuts for state in states
  )


@rule("cond", calls=True)
def _cond(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (index, *operands), branches = args, eqn.params["branches"]
  if platforms := eqn.params.get("branches_platforms"):
    device = jax.local_devices()[0]
    names = {device.platform, device.client.platform_version.split()[0]}
    chosen = (its is None or names & set(its) for its in platforms)
    return p.evaluate(
      next(b for b, ok in zip(branches, chosen) if ok), operands
    )
  states, bodies = _settled(
    p,
    eqn,
    args,
    _first_states(branches[0].out_avals),
    lambda states: [_trace(p, b, operands, [], states) for b in branches],
  )
  which, exact = p.at(index, SHARED), index.state.exact
  if not exact and _must_agree(states, bodies):
    (which,), exact = moves.from_first_rank(p.site, [which]), True
  return _results(eqn, lax.switch(which, bodies), states, exact)


@rule("scan", calls=True)
def _scan(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  params, jaxpr = eqn.params, eqn.params["jaxpr"]
  consts, carry, xs = map(list, params["ft_in"].update(args).unpack())
  xs, count = [_uncut_along_steps(p, x) for x in xs], len(carry)
  shifted = lambda state, by: state._replace(
    layout=state.layout and state.layout.renumbered(lambda axis: axis + by)
  )
  slices = [shifted(x.state, -1) for x in xs]

  def attempt(states: States) -> list[_Traced]:
    inside = states[:count] + slices
    return [_trace(p, jaxpr, consts, inside, states)]

  # The states of its stacked results are settled as those of one step.
  step = eqn.replace(outvars=[core.Var(aval) for aval in jaxpr.out_avals])
  step = p.memo.setdefault((id(eqn), "step"), (eqn, step))[1]
  first = [value.state for value in carry] + _first_states(
    jaxpr.out_avals[count:]
  )
  states, (body,) = _settled(p, step, [*consts, *carry, *xs], first, attempt)

  def run(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
    results = body(*carry, *x)
    return results[:count], results[count:]

  last, ys = lax.scan(
    run,
    _blocks(p, carry, states[:count]),
    [_strong(x.block) for x in xs],
    params["length"],
    params["reverse"],
    params["unroll"],
  )
  stacked = [shifted(state, 1) for state in states[count:]]
  return _results(eqn, [*last, *ys], states[:count] + stacked)


def _uncut_along_steps(p: Partitioner, x: Value) -> Value:
  if x.make:
    return p.made(x, p.guess(x.shape[1:]).with_axis(0))
  if not x.cut.on(0):
    return x
  labels = axes(x, [0])
  layout: Layout = layout_for(choose(p, [x], [labels], labels), labels)
  return Value(x.aval, operand(p, x, layout), layout, exact=True)


@rule("while", calls=True)
def _while(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  params = eqn.params
  cond, step = params["cond_jaxpr"], params["body_jaxpr"]
  if cond.out_avals[0].shape:
    return p.inline(functools.partial(_until_all_rows_stop, **params), args)
  a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
  limits, consts, carry = list(args[:a]), args[a:b], args[b:]
  states, (body,) = _settled(
    p,
    eqn,
    args,
    [value.state for value in carry],
    lambda states: [_trace(p, step, consts, states, states)],
  )
  if _must_agree(states, [body]) and _is_plain(cond):
    limits = _agreed_once(p, limits)
  test = _trace(p, cond, limits, states, [State(SHARED)])
  exact = test.found[0].exact
  agree = not exact and _must_agree(states, [body, test])

  def goes_on(xs: list[Any]) -> Array:
    return (moves.from_first_rank(p.site, test(*xs)) if agree else test(*xs))[0]

  ys = lax.while_loop(goes_on, lambda xs: body(*xs), _blocks(p, carry, states))
  return _results(eqn, ys, states, exact or agree)


def _is_plain(jaxpr: core.Jaxpr) -> bool:
  """Whether it surely has no `on_blocks`, whose constants differ by rank."""
  return all(
    (eqn.primitive.name in partitioner.rules or primitives.is_elementwise(eqn))
    and eqn.primitive.name != "on_blocks"
    and all(map(_is_plain, core.jaxprs_in_params(eqn.params)))
    for eqn in jaxpr.eqns
  )


def _agreed_once(p: Partitioner, values: Values) -> list[Value]:
  """If all ranks have one tolerance, a test of a sum needs no message."""
  doubtful = [
    v for v in values if v.layout == SHARED and not (v.shape or v.exact)
  ]
  if not doubtful:
    return list(values)
  agreed = iter(
    moves.from_first_rank(p.site, [_strong(v.block) for v in doubtful])
  )
  return [
    Value(v.aval, next(agreed), exact=True) if v in doubtful else v
    for v in values
  ]


def _until_all_rows_stop(
  *xs: Array,
  cond_jaxpr: core.Jaxpr,
  cond_nconsts: int,
  body_jaxpr: core.Jaxpr,
  body_nconsts: int,
) -> list[Array]:
  """A loop under `vmap`, whose predicate has a row for each element."""
  first = cond_nconsts + body_nconsts
  test = lambda carry: core.jaxpr_as_fun(cond_jaxpr)(
    *xs[:cond_nconsts], *carry
  )[0]

  def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
    live, old = state
    new = core.jaxpr_as_fun(body_jaxpr)(*xs[cond_nconsts:first], *old)
    rows = lambda x: lax.broadcast_in_dim(live, x.shape, range(live.ndim))
    carry = [lax.select(rows(x), y, x) for x, y in zip(old, new, strict=True)]
    return test(carry), carry

  start = test(xs[first:]), list(xs[first:])
  return lax.while_loop(lambda state: state[0].any(), step, start)[1]
