"""Tells `linear_transpose` which messages are linear.

JAX takes a call with no linear operand for a constant, and runs it. But what a
rank receives may be linear in a peer's input. So the use of the result decides.
It is a constant if it scales the input, or enters what has no transpose. It is
linear if it only adds to the output. A call whose result has neither use is
linear if it is given no data.

A wrong guess makes ranks differ, which the checks report.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import ad

from jaxmpi._core.primitive import callers, has_derivative, mpi_effect
from jaxmpi._runtime import jax_internals
from jaxmpi._runtime.wire import Role
from jaxmpi._transforms import dataflow
from jaxmpi._transforms.dataflow import NONE, Labels, Path
from jaxmpi._transforms.interception import Interceptor

_INPUT = "the input"  # Every other label is the path of a call.
_PRODUCTS = {lax.mul_p, lax.dot_general_p, lax.conv_general_dilated_p}
_CONSTANT_OPERAND = {lax.div_p: 1, lax.linalg.triangular_solve_p: 0}


def hook(name: str, f: Callable[..., Any]) -> Callable[..., Any]:
  if name != "linear_transpose":
    return f

  def decided(*args: Any) -> Any:
    with core.take_current_trace() as parent:
      trace = _Deferring(parent)
    with core.set_current_trace(trace):
      result = f(*args)
    return trace.finish(args, result)

  return decided


class _Deferring(Interceptor):
  """Stages the first call that may be linear, and all that must follow it."""

  _staging: Any = None

  def _is_staged(self, x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and x._trace is self._staging

  def _is_linear(self, x: Any) -> bool:
    return (
      isinstance(x, jax_internals.JaxprTracer)
      and x._trace.tag is self.parent_trace.tag  # type: ignore[attr-defined]
      and not x.is_known()
    )

  def process_primitive(
    self, primitive: core.Primitive, args: Any, params: dict[str, Any], /
  ) -> Any:
    effects = jax_internals.effects_of(primitive, args, params)
    if self._staging is None and effects >= {
      mpi_effect,
      jax_internals.always_active,
    }:
      self._info = jax.api_util.debug_info("linear_transpose", hook, (), {})
      self._info = self._info.with_unknown_names()
      self._staging = jax_internals.DynamicJaxprTrace(self._info)
    if self._staging is None or not (
      effects or any(map(self._is_staged, args))
    ):
      return super().process_primitive(primitive, args, params)
    with core.set_current_trace(self._staging):
      return primitive.bind(*args, **params)

  def process_call(
    self, primitive: Any, functions: Any, args: Any, params: dict[str, Any]
  ) -> Any:
    if self._staging is None:
      return super().process_call(primitive, functions, args, params)
    with core.set_current_trace(self._staging):
      return primitive.bind(*args, subfuns=tuple(functions), **params)

  def finish(self, args: Any, result: Any) -> Any:
    """Hands what was staged to the parent, and returns the true `result`."""
    if self._staging is None:
      return result
    leaves, tree = jax.tree.flatten(result)
    staged = [x for x in leaves if self._is_staged(x)]
    jaxpr, consts = self._staging.to_jaxpr(
      staged, self._info, source_info_util.current()
    )
    linear = _Guess().linear_calls(jaxpr, [*map(self._is_linear, consts)])
    jaxpr = _anchored(jax_internals.with_token_input(jaxpr), linear, ())
    values = iter(jax.core.eval_jaxpr(jaxpr, [], ad.anchor(args), *consts))
    return jax.tree.unflatten(
      tree, [next(values) if self._is_staged(x) else x for x in leaves]
    )


class _Guess:
  def __init__(self) -> None:
    self._unless_constant: set[Any] = set()
    self._constant: set[Any] = set()
    self._operands: dict[Path, Labels] = {}

  def linear_calls(
    self, jaxpr: core.Jaxpr, linear: Sequence[bool]
  ) -> set[Path]:
    inputs = [frozenset({_INPUT}) if its else NONE for its in linear]
    outputs = dataflow.follow(jaxpr, inputs, self._rule)
    for v, labels in zip(jaxpr.outvars, outputs, strict=True):
      if _is_float(v):
        self._unless_constant |= labels
    doubtful = {p for p, its in self._operands.items() if _INPUT not in its}
    return (doubtful & self._unless_constant) - self._constant

  def _rule(
    self, path: Path, eqn: core.JaxprEqn, operands: Sequence[Labels]
  ) -> Sequence[Labels] | None:
    floats = [
      labels if _is_float(v) else NONE
      for v, labels in zip(eqn.invars, operands, strict=True)
    ]
    if eqn.primitive in callers:
      return self._call(path, eqn, operands)
    if eqn.primitive in _PRODUCTS:
      for one, other in (floats[:2], floats[1::-1]):
        if other and _INPUT not in one:
          self._constant |= one
    elif eqn.primitive in _CONSTANT_OPERAND:
      self._constant |= floats[_CONSTANT_OPERAND[eqn.primitive]]
    elif not (
      jax_internals.has_transpose(eqn.primitive)
      and any(map(_is_float, eqn.outvars))
    ):
      self._constant.update(*floats)
    return None

  def _call(
    self, path: Path, eqn: core.JaxprEqn, operands: Sequence[Labels]
  ) -> Sequence[Labels]:
    site = eqn.params["site"]
    data: Any = eqn.invars[1].aval
    labels = NONE.union(operands[0] & {_INPUT}, *operands[1:])
    if jax_internals.always_active in eqn.effects:
      if (site.role, site.order) == (Role.PRIMAL, 0):
        self._operands[path] = labels
        labels |= {path}
        if not data.size:
          self._unless_constant.add(path)
      if _INPUT in labels:
        self._unless_constant |= labels
    return [labels] * len(eqn.outvars)


def _is_float(v: Any) -> bool:
  return isinstance(v.aval, jax.core.ShapedArray) and has_derivative(v.aval)


def _anchored(jaxpr: core.Jaxpr, calls: set[Path], path: Path) -> core.Jaxpr:
  """Makes each of `calls` depend on the token that is the first input."""
  anchor, eqns = jaxpr.invars[0], []
  for i, eqn in enumerate(jaxpr.eqns):
    here = (*path, i)
    if here in calls:
      token = core.Var(anchor.aval)
      both = [eqn.invars[0], anchor]
      eqns.append(core.new_jaxpr_eqn(both, [token], lax.after_all_p, {}, set()))
      eqn = eqn.replace(invars=[token, *eqn.invars[1:]])
    elif eqn.primitive.name in _ANCHORABLE and any(
      call[: len(here)] == here for call in calls
    ):
      at, params = jax_internals.token_operand_rules[eqn.primitive](
        **eqn.params
      )
      key = _ANCHORABLE[eqn.primitive.name]
      bodies = tuple(
        _anchored(body, calls, (*here, j))
        for j, body in enumerate(core.jaxprs_in_params(params))
      )
      eqn = eqn.replace(
        invars=[*eqn.invars[:at], anchor, *eqn.invars[at:]],
        params=params | {key: bodies if key == "branches" else bodies[0]},
      )
    eqns.append(eqn)
  return jaxpr.replace(eqns=eqns)


# The primitives that can be transposed around a call, and where their jaxpr is.
_ANCHORABLE = {
  "cond": "branches",
  "jit": "jaxpr",
  "remat2": "jaxpr",
  "scan": "jaxpr",
}
