"""Replaces or removes the equations that have effects, at any depth."""

from collections.abc import Callable, Iterable
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import custom_lin_p

from jaxmpi._core.primitive import callers, mpi_p
from jaxmpi._runtime import jax_internals

# Gets an equation whose insides are done, and whether a result of it is used.
# Returns the one to put in its place, or None.
type Rule = Callable[[core.JaxprEqn, bool], core.JaxprEqn | None]


def inside(eqn: core.JaxprEqn, rule: Rule) -> core.JaxprEqn:
  """`eqn`, with `rule` applied within the jaxprs that it holds."""
  before = _effects(core.jaxprs_in_params(eqn.params))
  if not before:
    return eqn
  params = {name: _param(value, rule) for name, value in eqn.params.items()}
  lost = before - _effects(core.jaxprs_in_params(params))
  return eqn.replace(params=params, effects=set(eqn.effects) - lost)


def _param(value: Any, rule: Rule) -> Any:
  if isinstance(value, core.Jaxpr):
    return within(value, rule)
  if isinstance(value, tuple) and any(isinstance(x, core.Jaxpr) for x in value):
    make = getattr(value, "_make", tuple)
    return make([_param(x, rule) for x in value])
  return value


def within(jaxpr: core.Jaxpr, rule: Rule) -> core.Jaxpr:
  atoms = [*jaxpr.outvars, *(v for eqn in jaxpr.eqns for v in eqn.invars)]
  used = {v for v in atoms if isinstance(v, core.Var)}
  rewritten = [
    rule(inside(eqn, rule), not used.isdisjoint(eqn.outvars))
    if eqn.effects
    else eqn
    for eqn in jaxpr.eqns
  ]
  eqns = [eqn for eqn in rewritten if eqn is not None]
  lost = _effects(jaxpr.eqns) - _effects(eqns)
  return jaxpr.replace(eqns=eqns, effects=set(jaxpr.effects) - lost)


def silenced(eqn: core.JaxprEqn, is_used: bool) -> core.JaxprEqn | None:
  """A rule for code that runs again. It keeps messages, but no other effect."""
  if (
    eqn.primitive in (mpi_p, custom_lin_p, jax_internals.link_p)
    or not _effects([eqn.params.get("program", eqn)])
    or any(core.jaxprs_in_params(eqn.params))
  ):
    return eqn
  if is_used or eqn.primitive in callers:
    raise NotImplementedError(
      "jaxmpi runs a function again to differentiate on_blocks, or a "
      "while_loop that communicates. That would repeat the effect of "
      f"{eqn.primitive}, whose result it needs. Move that call out, or use "
      "lax.scan."
    )
  return None


def _effects(parts: Iterable[Any]) -> set[core.Effect]:
  return {
    effect
    for part in parts
    for effect in part.effects
    if jax_internals.has_visible_effects({effect})
  }
