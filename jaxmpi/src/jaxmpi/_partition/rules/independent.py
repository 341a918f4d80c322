"""Primitives that do the same for each index of some axes."""

from jax import lax
from jax.extend.core import JaxprEqn

from jaxmpi._partition.labels import axes, labelled
from jaxmpi._partition.partitioner import Partitioner, Values, rule
from jaxmpi._partition.values import Value, shape_of


@rule("elementwise")
def _elementwise(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  shape = shape_of(eqn.outvars[0].aval)
  ins = [
    [d if n == shape[d] else None for d, n in enumerate(value.shape)]
    for value in args
  ]
  return labelled(p, eqn, args, ins, range(len(shape)))


@rule("device_put", calls=True)
def _identity(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  return args


@rule("optimization_barrier", calls=True)
def barrier(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  made = [value for value in args if not value.make and value.shape]
  blocks = dict(zip(made, lax.optimization_barrier([v.block for v in made])))
  return [
    Value(v.aval, blocks[v], v.layout, exact=v.exact) if v in blocks else v
    for v in args
  ]


@rule(
  "bitcast_convert_type",
  "random_split",
  "random_unwrap",
  "random_wrap",
)
def _last_axes_differ(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  common = min(len(args[0].shape), len(shape_of(eqn.outvars[0].aval)))
  labels = axes(args[0], range(common, len(args[0].shape)))
  return labelled(p, eqn, args, [labels], range(common))


@rule("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort", "top_k")
def _along_one_axis(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  name = "axis" if "axis" in eqn.params else "dimension"
  labels = axes(args[0], [eqn.params[name]])
  return labelled(p, eqn, args, [labels] * len(args), labels)


@rule("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")
def _batch_of_matrices(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  batch = range(len(args[0].shape) - 2)
  return labelled(p, eqn, args, [[*batch, None, None]] * len(args), batch)


@rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _window(p: Partitioner, eqn: JaxprEqn, args: Values) -> Values:
  names = "window_dimensions", "window_strides", "base_dilation"
  moving = [
    d
    for d, padding in enumerate(eqn.params["padding"])
    if any(padding) or any(eqn.params[name][d] != 1 for name in names)
  ]
  labels = axes(args[0], moving)
  return labelled(p, eqn, args, [labels], labels)
