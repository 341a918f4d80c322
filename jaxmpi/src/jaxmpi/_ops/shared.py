"""The pair of operations that mark shared values, and the check of those."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import Grouped, Packed, PyTree
from jaxmpi._core.primitive import (
  Arrays,
  Chain,
  Operation,
  RowCounts,
  Token,
  has_derivative,
)
from jaxmpi._core.site import Site, call_site
from jaxmpi._ops import reducers
from jaxmpi._ops.allreduce import Allreduce
from jaxmpi._ops.collective import collective, for_each_dtype
from jaxmpi._ops.reduction import reduction, summed
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Reducer, Role


def sum_to_shared(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Sums all ranks' `x` into one shared value, of which each rank has a copy.

  `x` and the result have one shape on all ranks. As a loss, the result counts
  once. It must pass through `from_shared` before it meets local data.

  Adjoint: `from_shared`, which sends nothing.
  """
  site = call_site("sum_to_shared", comm)
  return run(site, token, reduction, x, op=SumToShared(Reducer.SUM))


class SumToShared(Allreduce):
  handler = "Allreduce"

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    _compare(chain, ct)
    return chain(FromShared(), ct)


def from_shared(
  x: PyTree, *, comm: MPI.Intracomm | None = None, token: Token | None = None
) -> Any:
  """Returns `x`, a value that all ranks share, ready to meet local data.

  `x` has one shape and one value on all ranks, as a model's weights do. Nothing
  is sent until the backward pass, which sums its gradient over ranks.

  `x` may be a whole model. Its leaves that are not arrays are passed on as they
  are, and so are the batch statistics and random state of Flax NNX.

  Adjoint: `sum_to_shared`.
  """
  site = call_site("from_shared", comm)
  if isinstance(x, jax.Array | int | float | complex):
    return run(site, token, collective, x, op=FromShared())
  places, tree = jax.tree.flatten_with_path(x, lambda n: _is_state(site, n))
  leaves = [leaf for _, leaf in places]
  arrays = [leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves]
  paths = tuple(
    jax.tree_util.keystr(path)
    for path, leaf in places
    if isinstance(leaf, _ARRAYS)
  )
  returned = run(site, token, _share, arrays, paths=paths)
  shared = returned if token is None else returned[0]
  result = jax.tree.unflatten(
    tree, [a if b is None else b for a, b in zip(leaves, shared, strict=True)]
  )
  return result if token is None else (result, returned[1])


_ARRAYS = jax.Array, np.ndarray, np.generic


def _is_state(site: Site, node: Any) -> bool:
  """Whether `node` is a variable of Flax NNX that a model updates in place.

  An update to a copy would be lost, so the result holds the variable itself.
  """
  nnx = sys.modules.get("flax.nnx")
  if nnx is None:
    return False
  state = nnx.BatchStat, nnx.RngState, nnx.Intermediate, nnx.Cache
  if not isinstance(node, nnx.Module):
    return isinstance(node, state)
  is_variable = lambda child: isinstance(child, nnx.Variable)
  for path, child in jax.tree.leaves_with_path(node, is_variable):
    if is_variable(child) and not isinstance(child, (nnx.Param, *state)):
      expected = "each variable of an NNX model to be a Param or known state"
      advice = (
        "Say which are shared: graph, weights, state = nnx.split(model, "
        "nnx.Param, ...); model = nnx.merge(graph, "
        "jaxmpi.from_shared(weights), state)"
      )
      found = f"a {type(child).__name__} at {jax.tree_util.keystr(path)}"
      raise TypeError(site.fault(expected, found, advice))
  return False


def _share(
  chain: Chain, arrays: list[Array | None], paths: tuple[str, ...]
) -> list[Array | None]:
  """Takes the leaves alone, as the static data of a model need not hash."""
  packed = Packed(arrays, paths=paths)
  return packed.unpack(for_each_dtype(chain, packed, FromShared()))


class FromShared(Operation):
  handler = None

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    if primal.site.role == Role.PRIMAL:
      _compare(primal, *operands)
    return super().jvp(primal, tangent, operands, tangents)

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, SumToShared(Reducer.SUM), ct)


class StillShared(Operation):
  """Marks a shared result, whose cotangent the ranks then compare."""

  handler = None

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 1

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    _compare(chain, ct)
    return chain(self, ct)


def require_equal(chain: Chain, leaves: Sequence[Array]) -> None:
  """Has the checks compare `leaves` across ranks, whatever their dtypes."""
  arrays = [
    x if has_derivative(x) else x.astype(float)
    for x in Grouped(list(leaves)).arrays
    if x.dtype != jax.dtypes.float0
  ]
  for buffer, contents in Packed(jax.lax.stop_gradient(arrays)).parts():
    _compare(chain.carrying(contents), buffer)


def _compare(chain: Chain, x: Array) -> None:
  contents = chain.site.contents
  digits = jnp.finfo(contents.dtype).nmant
  # Half of the digits may differ, or two of them in a narrow float.
  bits = (digits + 3) // 2 if digits > 16 else max(digits - 2, 1)
  wide = x.astype(reducers.wire_dtype(Reducer.SUM, x.dtype))
  chain(Compare(contents.sizes, bits), wide)


@dataclass(frozen=True)
class Compare(Operation):
  """Has the ranks compare each leaf, to `bits` binary digits of its norm.

  It sends nothing itself, and waits for no rank.
  """

  sizes: tuple[int, ...]
  bits: int
  symmetric = True
  sends = False

  def row_counts(self, comm: Communicator) -> RowCounts:
    return 1, 0

  def agreed(self) -> dict[str, Any]:
    return {}

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    return primal.bind(self, *operands), [tangents[0][:0]]

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    return []

  def replay[T](self, operands: Sequence[T], results: Sequence[T]) -> None:
    return None
