"""What the collectives that combine data have in common.

`op` is one of mpi4py's. SUM, PROD, MAX and MIN are differentiable. Ties in MAX
and MIN share the derivative equally, and a NaN on any rank gives NaN.
"""

import functools
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from jax import Array

from jaxmpi._core.packing import PyTree
from jaxmpi._core.primitive import Arrays, Chain, Operation
from jaxmpi._ops import partials, reducers
from jaxmpi._ops.collective import collective
from jaxmpi._runtime.wire import Reducer


@dataclass(frozen=True)
class Reduction(Operation):
  """Linear for SUM, whose adjoint a subclass states. Others reduce to SUM."""

  reducer: Reducer
  in_place = True
  everywhere: ClassVar[bool] = False  # Whether all ranks get the whole result.

  def agreed(self) -> dict[str, Any]:
    fields = asdict(self)
    return {"op": fields.pop("reducer"), **fields}

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    (x,), (dx,) = operands, tangents
    y = primal(self, x)
    if self.reducer == Reducer.SUM:
      return [y], [tangent(self, dx)]
    return [y], [self.nonlinear_tangent(primal, tangent, x, y, dx)]

  def nonlinear_tangent(
    self, primal: Chain, tangent: Chain, x: Array, y: Array, dx: Array
  ) -> Array:
    """The sum over ranks of each one's partial derivative times its tangent."""
    x = x[None]  # All rows as one.
    if self.reducer == Reducer.PROD:
      partial = partials.product_of_others(primal, x)
    else:
      y = y[None] if self.everywhere else primal(_Constant(self.reducer), x)
      attained = (primal(partials.Copy(), x) == y).astype(x.dtype)
      partial = attained / primal(_Constant(Reducer.SUM), attained)
    return tangent(replace(self, reducer=Reducer.SUM), partial[0] * dx)

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    if self.reducer != Reducer.SUM:
      expected = "SUM, the only reduction that is linear, to transpose"
      raise ValueError(chain.site.fault(expected, self.reducer.name))
    return [self.adjoint(chain, *cts)]


class _Constant(partials.Constant, Reduction):
  handler = "Allreduce"
  symmetric = True


def reduction(
  chain: Chain, x: PyTree, op: Reduction, *, split: bool = False
) -> PyTree:
  reducers.check_dtypes(chain.site, op.reducer, x)
  wire = functools.partial(reducers.wire_dtype, op.reducer)
  return collective(chain, x, op, split=split, wire=wire)


def summed(chain: Chain, op: Operation, ct: Array) -> Array:
  """Applies a sum to data that so far was only moved, so may be too narrow."""
  wide = ct.astype(reducers.wire_dtype(Reducer.SUM, ct.dtype))
  return chain(op, wide).astype(ct.dtype)
