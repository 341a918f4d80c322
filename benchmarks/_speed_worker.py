"""One job of speed.py: times a library on one operation.

jaxmpi's job also times mpi4py, the C loop and a pure call, in turns with it.
Rank 0 prints a line of JSON for each size.
"""

import ctypes
import functools
import importlib
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from _timing import COMM, per_call
from mpi4py import MPI

type Run = Callable[[], Any]

SIZES = (8, 8 << 10, 1 << 20, 16 << 20)
LEFT, RIGHT = (COMM.rank - 1) % COMM.size, (COMM.rank + 1) % COMM.size


def expected(op: str, x: np.ndarray, calls: int) -> np.ndarray:
  """What `calls` dependent calls give, from NumPy."""
  xs = np.array(COMM.allgather(x))
  step: Callable[[Any], Any] = {
    "allreduce": lambda xs: np.broadcast_to(xs.sum(0), xs.shape),
    "sendrecv": lambda xs: np.roll(xs, 1, 0),
    "alltoall": lambda xs: xs.swapaxes(0, 1),
    "bcast": lambda xs: np.broadcast_to(xs[0], xs.shape),
  }[op]
  for _ in range(calls):
    xs = step(xs)
  return xs[COMM.rank]


def c_loop(path: str, op: str, x: np.ndarray, calls: int) -> Run:
  loop = ctypes.CDLL(path).loop
  loop.restype = ctypes.c_void_p
  a, b = np.empty_like(x), np.empty_like(x)
  pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, a, b)]

  def run() -> np.ndarray:
    last = loop(op.encode(), *pointers, x.size, ctypes.c_long(calls))
    return a if last == a.ctypes.data else b

  return run


def mpi4py_loop(op: str, x: np.ndarray, calls: int) -> Run:
  def raw(name: str) -> Any:
    """The method without the wrapper that importing jaxmpi gives it."""
    return inspect.unwrap(getattr(MPI.Comm, name)).__get__(COMM)

  bcast = raw("Bcast")
  call: Callable[[Any, Any], None] = {
    "allreduce": raw("Allreduce"),
    "sendrecv": lambda a, b: COMM.Sendrecv(a, RIGHT, 0, b, LEFT, 0),
    "alltoall": raw("Alltoall"),
    "bcast": lambda a, _: bcast(a, 0),
  }[op]
  scratch = np.empty_like(x), np.empty_like(x)

  def run() -> np.ndarray:
    a, b = scratch
    a[...] = x
    for _ in range(calls):
      call(a, b)
      if op != "bcast":
        a, b = b, a
    return a

  return run


def in_jit(step: Callable[[Any], Any], x: Any, calls: int) -> Run:
  @jax.jit
  def loop(x: Any) -> Any:
    return jax.lax.fori_loop(0, calls, lambda _, x: step(x), x)

  return lambda: loop(x)


def in_python(step: Callable[[Any], Any], x: jax.Array, calls: int) -> Run:
  return lambda: functools.reduce(lambda x, _: step(x), range(calls), x)


def main(name: str, op: str, c_library: str, turns: str) -> None:
  library = importlib.import_module(name)
  step: Callable[[Any], Any] = {
    "allreduce": lambda x: library.allreduce(x, MPI.SUM),
    "sendrecv": lambda x: library.sendrecv(x, x, LEFT, RIGHT),
    "alltoall": library.alltoall,
    "bcast": lambda x: library.bcast(x, 0),
  }[op]
  for size in SIZES:
    shape = COMM.size, size // 4 // COMM.size
    x = np.random.default_rng(COMM.rank).random(shape, np.float32)
    on_device = jax.device_put(x)
    makers: dict[str, Callable[[int], Run]] = {
      f"{name} loop": functools.partial(in_jit, step, on_device),
      f"{name} call": functools.partial(in_python, jax.jit(step), on_device),
      f"{name} eager": functools.partial(in_python, step, on_device),
    }
    if name == "jaxmpi":
      makers["C"] = functools.partial(c_loop, c_library, op, x)
      makers["mpi4py"] = functools.partial(mpi4py_loop, op, x)
    want = expected(op, x, 3)
    for contender, make in makers.items():
      np.testing.assert_allclose(make(3)(), want, 1e-5, err_msg=contender)
    if name == "jaxmpi" and size == SIZES[0]:
      pure = jax.jit(lambda x: x + 1)
      makers["pure call"] = functools.partial(in_python, pure, on_device)
    # A run of the largest maps fresh memory, which many calls must outweigh.
    times = per_call(makers, int(turns), 0.3 if size == SIZES[-1] else 0.03)
    if COMM.rank == 0:
      print(json.dumps([size, times]), flush=True)


if __name__ == "__main__":
  main(*sys.argv[1:])
