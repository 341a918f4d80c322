"""Runs a handler on host copies of arrays that live on another device."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from mpi4py import MPI

from jaxmpi import _native


class _Array(ctypes.Structure):
  """As Array in native/call.h."""

  _fields_ = (
    ("data", ctypes.c_void_p),
    ("count", ctypes.c_int64),
    ("width", ctypes.c_int64),
    ("type", ctypes.c_size_t),
    ("row", ctypes.c_int64),
  )


# As Datatype in native/handlers.cc: others travel as unsigned integers.
_DATATYPES = {
  "int8": MPI.INT8_T,
  "int16": MPI.INT16_T,
  "int32": MPI.INT32_T,
  "int64": MPI.INT64_T,
  "float32": MPI.FLOAT,
  "float64": MPI.DOUBLE,
  "complex64": MPI.C_FLOAT_COMPLEX,
  "complex128": MPI.C_DOUBLE_COMPLEX,
}


def _array(x: np.ndarray) -> Any:
  unsigned = getattr(MPI, f"UINT{8 * x.itemsize}_T", None)
  datatype: Any = _DATATYPES.get(x.dtype.name, unsigned)
  row = math.prod(x.shape[1:])
  array = _Array(x.ctypes.data, x.size, x.itemsize, datatype.handle, row)
  return ctypes.byref(array)


def run(
  handler: str,
  label: str,
  spec: np.ndarray,
  results: Sequence[ShapedArray],
  *operands: np.ndarray,
) -> list[np.ndarray]:
  """The host callback. It takes and returns rows, then any envelopes."""
  # MPI checks the address of an empty array too, and NumPy's own have one.
  x, *envelopes = (
    np.ascontiguousarray(a if a.size else a.copy()) for a in operands
  )
  y, *matched = (np.empty(aval.shape, aval.dtype) for aval in results)
  first, second, *_ = [a.ctypes for a in envelopes] + [None, None]
  _native.library.jaxmpi_run(
    handler.encode(),
    label.encode(),
    spec.ctypes,
    _array(x),
    _array(y),
    first,
    second,
    matched[0].ctypes if matched else None,
  )
  return [y, *matched]
