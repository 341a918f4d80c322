"""Evaluates a jaxpr of whole arrays on this rank's blocks.

The program has already been differentiated and batched. Every choice here
depends only on what all ranks know, so they make the same calls.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core, source_info_util

from jaxmpi._core.site import Site
from jaxmpi._domains.specs import Shape
from jaxmpi._partition import moves, primitives
from jaxmpi._partition.gathers import Gather
from jaxmpi._partition.layouts import LOCAL, SHARED, Layout
from jaxmpi._partition.values import Value, shape_of
from jaxmpi._runtime import jax_internals

type Values = Sequence[Value]
# Returns None if it does not apply, and the operands must then be gathered.
type Rule = Callable[["Partitioner", core.JaxprEqn, Values], Values | None]
type Declared = Sequence[tuple[Shape, Layout]]

LARGE = 1024  # Entries. A smaller array is made at once, and whole.
_DEEPEST = 20  # Of unmade values, each of which takes some of Python's stack.

rules: dict[str, Rule] = {}
# Those that need to see even an equation whose operands are all shared.
_always: set[str] = set()
_calls: set[str] = set()


def rule(
  *names: str, creates: bool = False, calls: bool = False
) -> Callable[[Rule], Rule]:
  """Registers a rule, for primitives that may create arrays or call jaxprs."""

  def register(f: Rule) -> Rule:
    rules.update(dict.fromkeys(names, f))
    _always.update(names * creates)
    _calls.update(names * calls)
    return f

  return register


def bind(eqn: core.JaxprEqn, xs: Sequence[Any], **changes: Any) -> list[Any]:
  primitive = eqn.primitive
  out = primitive.bind(*xs, **primitive.get_bind_params(eqn.params | changes))
  return list(out) if primitive.multiple_results else [out]


def pruned(jaxpr: core.Jaxpr) -> core.Jaxpr:
  """A message is an effect, so dead code must go before any is added."""
  if jaxpr.is_high or jax_internals.ref_effect in jaxpr.effects:
    jaxpr = jax_internals.discharge_state(jaxpr)
  used = [True] * len(jaxpr.outvars)
  return jax_internals.dce_jaxpr_consts(jaxpr, used, instantiate=True)[0]


class Partitioner:
  """Partitions one program.

  Args:
    declared: the shapes and layouts that its specs describe.
  """

  def __init__(self, site: Site, declared: Declared) -> None:
    self.site, self.rank = site, site.comm.rank
    self.gathers: list[Gather] = []
    self.memo: dict[Any, Any] = {}  # For rules.
    cut = [(shape, layout) for shape, layout in declared if layout.cuts]
    self._declared = {c.runs for _, layout in cut for c in layout.cuts}
    self._seen = dict(reversed(cut))
    # An array of fewer entries is no more than the user chose to cut.
    self._little = min((np.prod(shape) // 2 for shape, _ in cut), default=0)
    self._eqns: list[core.JaxprEqn] = []
    self._inlining: list[core.JaxprEqn] = []

  def block_aval(self, aval: Any, layout: Layout) -> Any:
    if not layout.cuts:
      return aval
    return aval.update(shape=layout.block_shape(aval.shape, self.rank))

  def is_declared(self, layout: Layout) -> bool:
    return all(cut.runs in self._declared for cut in layout.cuts)

  def guess(self, shape: Shape) -> Layout:
    """For an unmade value that must be stored: that of an array like it."""
    ends = itertools.combinations(range(len(shape) + 1), 2)
    for start, stop in sorted(ends, key=lambda pair: pair[0] - pair[1]):
      if layout := self._seen.get(shape[start:stop]):
        return layout.renumbered(lambda axis: axis + start)
    return SHARED

  def note_gather(self, value: Value, always: bool = False) -> None:
    if always or value.size >= self._little:
      eqns = [*self._inlining[:1], *self._eqns[::-1]]
      self.gathers.append(Gather.of(value.aval.str_short(), eqns))

  def at(self, value: Value, layout: Layout) -> Array:
    """This rank's block of `value` under `layout`."""
    if value.layout == layout or not (
      value.make or value.is_cut or layout.cuts
    ):
      return value.block
    if value.layout == LOCAL:
      expected = "what on_blocks captures from outside to be used only there"
      found = "that its derivative meets a whole array"
      advice = "Pass it to on_global and to on_blocks, with a spec."
      raise ValueError(self.site.fault(expected, found, advice))
    if not value.size:
      return jnp.zeros(
        self.block_aval(value.aval, layout).shape, value.aval.dtype
      )
    with core.take_current_trace() as here:
      # What is made outside a loop is not made again in each step.
      trace = value.home or here
    if (layout, trace) not in value.copies:
      with core.set_current_trace(trace):
        made = value.make(layout) if value.make else value
        value.copies[layout, trace] = moves.move(
          self.site, made.block, value.shape, made.cut, layout
        )
    return value.copies[layout, trace]

  def made(self, value: Value, layout: Layout | None = None) -> Value:
    """`value`, under `layout`. By default that is its own, or a guess."""
    layout = layout or value.layout or self.guess(value.shape)
    exact = value.state.exact
    return Value(value.aval, self.at(value, layout), layout, exact=exact)

  def evaluate(self, jaxpr: core.Jaxpr, args: Values) -> list[Value]:
    consts = [_constant(jax.typeof(x), x) for x in jaxpr.consts]
    env = dict(zip(jaxpr.all_invars, [*consts, *args], strict=True))

    def read(atom: Any) -> Value:
      if isinstance(atom, core.Literal):
        return _constant(atom.aval, atom.val)
      return env[atom]

    for eqn in jaxpr.eqns:
      info, operands = eqn.source_info, [read(v) for v in eqn.invars]
      names = source_info_util.current_name_stack() + info.name_stack
      self._eqns.append(eqn)
      with (
        eqn.ctx.manager,
        source_info_util.user_context(info.traceback, name_stack=names),
      ):
        results = self._equation(eqn, operands)
        results = [self._finished(eqn, operands, y) for y in results]
      self._eqns.pop()
      env.update(zip(eqn.outvars, results, strict=True))
    return [read(v) for v in jaxpr.outvars]

  def inline(self, f: Callable[..., Any], args: Values) -> list[Value]:
    """Does an equation's work by other operations on whole arrays."""
    self._inlining.append(self._eqns[-1])
    jaxpr = pruned(jax.make_jaxpr(f)(*[value.aval for value in args]))
    results = self.evaluate(jaxpr, args)
    self._inlining.pop()
    return results

  def _equation(self, eqn: core.JaxprEqn, args: Values) -> Values:
    name = eqn.primitive.name
    if name in _calls and (results := rules[name](self, eqn, args)) is not None:
      return results
    if name not in rules and not primitives.is_elementwise(eqn):
      if (definition := self._definition(eqn)) is not None:
        return self.evaluate(definition, args)
    avals: list[Any] = [v.aval for v in eqn.outvars]
    if any(value.layout == LOCAL for value in args):
      for value in args:
        self.at(Value(value.aval, layout=LOCAL), value.cut)  # It may raise.
      ys = bind(eqn, [self.at(value, SHARED) for value in args])
      return [Value(aval, y, LOCAL) for aval, y in zip(avals, ys, strict=True)]
    if avals and not eqn.effects and all(0 in shape_of(a) for a in avals):
      return [Value(aval, jnp.zeros(aval.shape, aval.dtype)) for aval in avals]
    if name not in _calls and (
      name in _always or any(value.layout != SHARED for value in args)
    ):
      default = rules["elementwise"] if primitives.is_elementwise(eqn) else None
      if (apply := rules.get(name, default)) and (
        results := apply(self, eqn, args)
      ) is not None:
        return results
    for value in args:
      if value.is_cut and any(value.shape[c.axis] > 1 for c in value.cut.cuts):
        self.note_gather(value, always=True)
    ys = bind(eqn, [self.at(value, SHARED) for value in args])
    results = [Value(aval, y) for aval, y in zip(avals, ys, strict=True)]
    if len(results) == 1 and _is_small(avals[0]) and not eqn.effects:
      if all(value.constant for value in args):
        results[0].constant = functools.partial(_folded, eqn, args)
    return results

  def _definition(self, eqn: core.JaxprEqn) -> core.Jaxpr | None:
    if id(eqn) not in self.memo:
      jaxpr = primitives.definition(eqn)
      self.memo[id(eqn)] = eqn, jaxpr and pruned(jaxpr)
    found: core.Jaxpr | None = self.memo[id(eqn)][1]
    return found

  def _finished(self, eqn: core.JaxprEqn, args: Values, value: Value) -> Value:
    if value.exact is None:
      exact = primitives.is_exact(eqn)
      value.exact = exact and all(arg.state.exact for arg in args)
    if value.make and (value.size < LARGE or value.depth > _DEEPEST):
      constant = value.constant
      value = self.made(value, SHARED if value.size < LARGE else None)
      if _is_small(value.aval) and all(arg.constant for arg in args):
        constant = functools.partial(_folded, eqn, args)
      value.constant = constant
    if value.is_cut and min(value.shape) > 0:
      if all(value.shape[cut.axis] > 1 for cut in value.cut.cuts):
        self._seen.setdefault(value.shape, value.cut)
    return value


def _is_small(aval: Any) -> bool:
  return hasattr(aval, "shape") and aval.size <= 16


def _constant(aval: Any, x: Any) -> Value:
  known = _is_small(aval) and not isinstance(x, jax.core.Tracer)
  return Value(aval, x, exact=True, constant=(lambda: x) if known else None)


def _folded(eqn: core.JaxprEqn, args: Values) -> Any:
  operands = [value.constant() for value in args if value.constant]
  with jax.ensure_compile_time_eval():
    return bind(eqn, operands)[0]
