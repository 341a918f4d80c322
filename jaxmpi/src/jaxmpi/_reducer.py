"""The ways to combine data, and the dtypes that each fits."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

from jaxmpi._packing import PyTree, whole_bytes
from jaxmpi._site import Site


class Reducer(enum.IntEnum):
  """The predefined operations of MPI. As Reducer in native/reductions.cc."""

  SUM = 0
  PROD = 1
  MAX = 2
  MIN = 3
  BAND = 4
  BOR = 5
  BXOR = 6
  LAND = 7
  LOR = 8
  LXOR = 9

  def __repr__(self) -> str:
    return self.name

  def wire(self, dtype: np.dtype) -> np.dtype:
    """The dtype in which `dtype` is reduced."""
    if self >= Reducer.LAND or dtype == np.bool_:
      return np.dtype(np.bool_)
    if self >= Reducer.BAND or dtype.itemsize >= 4:
      return whole_bytes(dtype)
    # MPI has no narrow floats, and need not let narrow integers wrap around.
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    return np.dtype(np.int32 if is_integer else np.float32)

  def check(self, site: Site, tree: PyTree) -> None:
    kinds: tuple[Any, ...]
    if self <= Reducer.PROD:
      kinds, expected = (jnp.integer, jnp.inexact), "numbers"
    elif self <= Reducer.MIN:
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
          site.fault(f"{expected} for {self.name}", leaf.dtype, advice)
        )


_BY_HANDLE = {getattr(MPI, reducer.name).handle: reducer for reducer in Reducer}


def find_reducer(site: Site, op: Any) -> Reducer:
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
