"""Follows labels from the inputs of a jaxpr to what depends on them."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import primitives

type Labels = frozenset[Hashable]
type Path = tuple[int, ...]  # An equation's index, and those around it.
# Gives the labels of an equation's results, or None for the usual: all that its
# operands have. It sees only those that hold no jaxpr.
type Rule = Callable[
  [Path, core.JaxprEqn, Sequence[Labels]], Sequence[Labels] | None
]

NONE: Labels = frozenset()


def follow(
  jaxpr: core.Jaxpr, inputs: Sequence[Labels], rule: Rule, path: Path = ()
) -> list[Labels]:
  """The labels of the outputs."""
  env: dict[Any, Labels] = collections.defaultdict(frozenset)
  env.update(zip(jaxpr.invars, inputs, strict=True))

  def read(atoms: Sequence[Any]) -> list[Labels]:
    return [env[v] if isinstance(v, core.Var) else NONE for v in atoms]

  for i, eqn in enumerate(jaxpr.eqns):
    operands = read(eqn.invars)
    results = through(eqn, operands, rule, (*path, i))
    env.update(zip(eqn.outvars, results, strict=True))
    for v in eqn.invars:
      if isinstance(v.aval, jax.ref.AbstractRef):
        env[v] = NONE.union(*operands)
  return read(jaxpr.outvars)


def through(
  eqn: core.JaxprEqn, operands: list[Labels], rule: Rule, path: Path = ()
) -> Sequence[Labels]:
  """The labels of the results of one equation."""
  every = NONE.union(*operands)
  bodies = list(core.jaxprs_in_params(eqn.params))
  if not bodies:
    results = rule(path, eqn, operands)
    return [every] * len(eqn.outvars) if results is None else results

  def run(index: int, inputs: Sequence[Labels]) -> list[Labels]:
    return follow(bodies[index], inputs, rule, (*path, index))

  def loop(index: int, inputs: list[Labels], first: int, count: int) -> Any:
    while True:
      results = run(index, inputs)
      old = inputs[first : first + count]
      new = [a | b for a, b in zip(old, results, strict=False)]
      if new == old:
        return [*new, *results[count:]]
      inputs = [*inputs[:first], *new, *inputs[first + count :]]

  if eqn.primitive is primitives.scan_p:
    consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    return loop(0, operands, consts, carry)
  if eqn.primitive is primitives.while_p:
    which = bodies.index(eqn.params["body_jaxpr"])
    inputs = operands[eqn.params["cond_nconsts"] :]
    return loop(which, inputs, eqn.params["body_nconsts"], len(eqn.outvars))
  if eqn.primitive is primitives.cond_p:
    branches = [run(i, operands[1:]) for i in range(len(bodies))]
    return [operands[0].union(*each) for each in zip(*branches, strict=True)]
  counts = [(len(body.invars), len(body.outvars)) for body in bodies]
  if counts == [(len(operands), len(eqn.outvars))]:  # It is a call.
    return run(0, operands)
  for i, body in enumerate(bodies):
    every = every.union(*run(i, [every] * len(body.invars)))
  return [every] * len(eqn.outvars)
