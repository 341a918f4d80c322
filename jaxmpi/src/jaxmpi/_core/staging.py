"""Runs a handler on host copies of arrays that live on another device.

It builds the call that XLA would have made, so the handler cannot tell.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray

from jaxmpi._runtime.library import native

type Attributes = dict[str, Any]


def run(
  handler: str,
  attributes: Attributes,
  avals_out: Sequence[ShapedArray],
  *operands: np.ndarray,
) -> list[np.ndarray]:
  """The host callback. It takes and returns arrays, then any envelopes."""
  # The frame only points into these, so they must outlive the call.
  inputs = [np.ascontiguousarray(x) for x in operands]
  results = [np.empty(aval.shape, aval.dtype) for aval in avals_out]
  frame = ctypes.c_void_p(native.jaxmpi_new_frame())
  for x in inputs:
    native.jaxmpi_add_operand(frame, *_describe(x))
  for y in results:
    native.jaxmpi_add_result(frame, *_describe(y))
  for name, value in attributes.items():
    if isinstance(value, str):
      native.jaxmpi_add_text(frame, name.encode(), value.encode())
    else:
      numbers = _describe(np.asarray(value))
      native.jaxmpi_add_numbers(frame, name.encode(), *numbers)
  native.jaxmpi_run_frame(frame, handler.encode())
  return results


def _describe(x: np.ndarray) -> tuple[Any, ...]:
  pointers = x.ctypes
  return x.dtype.name.encode(), x.itemsize, x.ndim, pointers.shape, pointers
