"""Refuses a Jacobian that would be a sum over ranks.

Under `jacfwd`, all ranks move their i-th input at once. That is one column only
if the input is shared, so no tangent may reach a message but by `from_shared`.
The same holds of `jacrev` in the backward pass, where `sum_to_shared` has
become `from_shared`.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmpi._core.primitive import callers, has_derivative, mpi_effect, mpi_p
from jaxmpi._runtime import jax_internals
from jaxmpi._transforms import dataflow
from jaxmpi._transforms.dataflow import NONE, Labels
from jaxmpi._transforms.interception import Interceptor

_LOCAL: Labels = frozenset({"moved on each rank"})
_FAULTS = {
  "jacfwd": (
    "the input of jacfwd or hessian to reach a message only by from_shared",
    "Each column of the Jacobian would be a sum over ranks. For the whole "
    "Jacobian, take it inside jaxmpi.on_global. To move all ranks at once, "
    "use vmap of jvp.",
  ),
  "jacrev": (
    "the result of jacrev to be a scalar, or to follow a message only by "
    "sum_to_shared",
    "Each row of the Jacobian would be a sum over ranks. For the whole "
    "Jacobian, take it inside jaxmpi.on_global. To move all ranks at once, "
    "use vmap of vjp.",
  ),
}


def _sent(eqn: core.JaxprEqn) -> list[bool]:
  op = eqn.params["op"]
  return [op.sends and op.handler is not None] * (len(eqn.invars) - 1)


# For each of `callers`: which operands after the token must not be moved.
local_operands: dict[core.Primitive, Callable[..., list[bool]]] = {mpi_p: _sent}


def hook(name: str, f: Callable[..., Any]) -> Callable[..., Any]:
  if name not in _FAULTS:
    return f

  def watched(basis: Any) -> Any:
    with core.take_current_trace() as batch_trace:
      watch = _Watch(name, batch_trace)
    if name == "jacrev":  # The gradient of a sum of losses is well defined.
      watch.clear(
        [x for x in jax.tree.leaves(basis) if not jax.typeof(x).shape]
      )
    with core.set_current_trace(_Trace(batch_trace, watch)):
      return f(basis)

  return watched


class _Watch:
  """Knows which values depend on the basis other than by `from_shared`."""

  def __init__(self, name: str, batch_trace: Any) -> None:
    self._name = name
    self._tag = batch_trace.tag
    # Only a batched value can depend on it. These do not, though batched.
    self._clear: Any = weakref.WeakValueDictionary()

  def _is_batched(self, x: Any) -> bool:
    return (
      isinstance(x, jax_internals.BatchTracer)
      and x._trace.tag is self._tag
      and x.batch_dim is not None
    )

  def is_local(self, x: Any) -> bool:
    return self._is_batched(x) and id(x) not in self._clear

  def any_cleared(self, xs: Sequence[Any]) -> bool:
    return any(id(x) in self._clear for x in xs)

  def clear(self, xs: Sequence[Any]) -> None:
    self._clear.update({id(x): x for x in xs if self._is_batched(x)})

  def spoil_refs(self, xs: Sequence[Any]) -> None:
    for x in xs:
      if isinstance(jax.typeof(x), jax.ref.AbstractRef):
        self._clear.pop(id(x), None)

  def rule(
    self, path: Any, eqn: core.JaxprEqn, operands: Sequence[Labels]
  ) -> Sequence[Labels] | None:
    if eqn.primitive not in callers:
      return None
    avals: list[Any] = [v.aval for v in eqn.invars[1:]]
    local = local_operands[eqn.primitive](eqn)
    if any(
      labels and its and aval.size and has_derivative(aval)
      for aval, labels, its in zip(avals, operands[1:], local, strict=True)
    ):
      expected, advice = _FAULTS[self._name]
      site = eqn.params["site"]
      raise ValueError(site.fault(expected, "one that does not", advice))
    return [NONE] * len(eqn.outvars)


class _Trace(Interceptor):
  def __init__(self, parent: jax_internals.Trace, watch: _Watch) -> None:
    super().__init__(parent)
    self._watch = watch

  def process_primitive(
    self, primitive: core.Primitive, args: Any, params: dict[str, Any], /
  ) -> Any:
    watch = self._watch
    labels = [_LOCAL if watch.is_local(x) else NONE for x in args]
    found = None
    if any(labels):
      watch.spoil_refs(args)
      found = self._follow(primitive, args, params, labels)
    returned = super().process_primitive(primitive, args, params)
    results = returned if primitive.multiple_results else [returned]
    if not any(labels):
      watch.clear(results)
    elif found is not None:
      watch.clear([y for y, its in zip(results, found, strict=True) if not its])
    return returned

  def _follow(
    self, primitive: Any, args: Any, params: Any, labels: Sequence[Labels]
  ) -> Sequence[Labels] | None:
    """The labels of the results, or None if all batched ones have a label."""
    bodies = list(core.jaxprs_in_params(params))
    if not (
      primitive in callers
      or any(mpi_effect in body.effects for body in bodies)
      or (bodies and self._watch.any_cleared(args))
    ):
      return None
    avals = [jax.typeof(x) for x in args]
    results, effects = primitive.abstract_eval(*avals, **params)
    results = results if primitive.multiple_results else [results]
    eqn = core.new_jaxpr_eqn(
      [*map(core.Var, avals)],
      [*map(core.Var, results)],
      primitive,
      params,
      effects,
    )
    return dataflow.through(eqn, list(labels), self._watch.rule)

  def process_call(
    self, primitive: Any, functions: Any, args: Any, params: dict[str, Any]
  ) -> Any:
    watch = self._watch
    found: list[bool] = []
    local = [*map(watch.is_local, args)]

    @jax_internals.transformation2
    def watched(f: Callable[..., Any], *inner: Any) -> Any:
      watch.clear([x for x, its in zip(inner, local, strict=True) if not its])
      with core.take_current_trace() as parent:
        trace = _Trace(parent, watch)
      with core.set_current_trace(trace):
        results = f(*inner)
      found[:] = map(watch.is_local, results)
      return results

    if primitive.name != "shard_map":  # Its function is no WrappedFun.
      functions = [watched(functions[0]), *functions[1:]]
    results = super().process_call(primitive, functions, args, params)
    if found or not any(local):
      found = found or [False] * len(results)
      watch.clear([y for y, its in zip(results, found, strict=True) if not its])
    return results
