"""Sums, products and other reductions, which ranks finish together."""

from typing import Any

from jax.extend.core import JaxprEqn

from jaxmpi._partition.labels import Reduction, axes, labelled
from jaxmpi._partition.layouts import SHARED
from jaxmpi._partition.partitioner import Partitioner, Values, bind, rule
from jaxmpi._runtime.wire import Reducer

_REDUCERS = {
  "reduce_and": Reducer.BAND,
  "reduce_max": Reducer.MAX,
  "reduce_min": Reducer.MIN,
  "reduce_or": Reducer.BOR,
  "reduce_prod": Reducer.PROD,
  "reduce_sum": Reducer.SUM,
  "reduce_xor": Reducer.BXOR,
}


def _by(reducer: Reducer, eqn: JaxprEqn) -> Reduction:
  result: Any = eqn.outvars[0].aval
  return Reduction.by(reducer, result.dtype)


@rule(*_REDUCERS)
def _reduce(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  labels = axes(args[0])
  out = [d for d in labels if d not in eqn.params["axes"]]
  reduction = _by(_REDUCERS[eqn.primitive.name], eqn)
  return labelled(p, eqn, args, [labels], out, reduction=reduction)


@rule("reduce")
def _reduce_by_function(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  """Takes the initial values for identities, as XLA does."""
  count, labels = len(args) // 2, axes(args[0])
  out = [d for d in labels if d not in eqn.params["dimensions"]]
  first = [p.at(value, SHARED) for value in args[count:]]
  reduction = Reduction(
    None, lambda xs: bind(eqn, [*xs, *first], dimensions=(0,))
  )
  ins = [labels] * count + [[]] * count
  return labelled(p, eqn, args, ins, out, reduction=reduction)


@rule("dot_general")
def _dot(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  (left_sum, right_sum), (left_batch, right_batch) = eqn.params[
    "dimension_numbers"
  ]
  left = [("left", d) for d in range(len(args[0].shape))]
  right = [("right", d) for d in range(len(args[1].shape))]
  for i, j in zip((*left_sum, *left_batch), (*right_sum, *right_batch)):
    right[j] = left[i]
  out = [left[i] for i in left_batch]
  out += [label for label in left if label not in right]
  out += [label for label in right if label not in left]
  return labelled(
    p, eqn, args, [left, right], out, reduction=_by(Reducer.SUM, eqn)
  )


@rule("conv_general_dilated")
def _convolution(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  params = eqn.params
  grouped = params["feature_group_count"] > 1
  names = [("batch", "in"), ("out", "in"), ("batch", "out")]
  free = {"batch"} if grouped else {"batch", "in", "out"}
  free = free if params["batch_group_count"] == 1 else set()
  labels = []
  for order, pair in zip(params["dimension_numbers"], names, strict=True):
    its = {axis: name for axis, name in zip(order, pair) if name in free}
    labels.append([its.get(axis) for axis in range(len(order))])
  return labelled(
    p, eqn, args, labels[:2], labels[2], reduction=_by(Reducer.SUM, eqn)
  )
