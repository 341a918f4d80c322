"""The ways to combine data, and the dtypes that each fits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

from jaxmpi._core.packing import PyTree, whole_bytes
from jaxmpi._core.site import Site
from jaxmpi._runtime.wire import Reducer

_BY_HANDLE = {getattr(MPI, reducer.name).handle: reducer for reducer in Reducer}


def find(site: Site, op: Any) -> Reducer:
  if isinstance(op, MPI.Op) and op.handle in _BY_HANDLE:
    return _BY_HANDLE[op.handle]
  expected = f"one of mpi4py's {', '.join(Reducer.__members__)} as op"
  if not isinstance(op, MPI.Op):
    raise TypeError(site.fault(expected, repr(op)))
  found = (
    "another predefined MPI.Op" if op.is_predefined else "a user-defined one"
  )
  advice = "Use allgather, and reduce its result with JAX."
  raise NotImplementedError(site.fault(expected, found, advice))


def wire_dtype(reducer: Reducer, dtype: np.dtype) -> np.dtype:
  """The dtype in which `dtype` is reduced."""
  if reducer >= Reducer.LAND or dtype == np.bool_:
    return np.dtype(np.bool_)
  if reducer >= Reducer.BAND or dtype.itemsize >= 4:
    return whole_bytes(dtype)
  # MPI has no narrow floats, and need not let narrow integers wrap around.
  is_integer = jnp.issubdtype(dtype, jnp.integer)
  return np.dtype(np.int32 if is_integer else np.float32)


def check_dtypes(site: Site, reducer: Reducer, tree: PyTree) -> None:
  kinds: tuple[Any, ...]
  if reducer <= Reducer.PROD:
    kinds, expected = (jnp.integer, jnp.inexact), "numbers"
  elif reducer <= Reducer.MIN:
    kinds = jnp.bool_, jnp.integer, jnp.floating
    expected = "real numbers or booleans"
  else:
    kinds, expected = (jnp.bool_, jnp.integer), "booleans or integers"
  for leaf in jax.tree.leaves(tree):
    if leaf.dtype != jax.dtypes.float0 and not any(
      jnp.issubdtype(leaf.dtype, kind) for kind in kinds
    ):
      advice = ""
      if leaf.dtype == np.bool_:
        advice = "Use LOR or LAND, or convert to integers to count."
      raise TypeError(
        site.fault(f"{expected} for {reducer.name}", leaf.dtype, advice)
      )
