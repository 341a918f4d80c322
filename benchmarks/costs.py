"""Measures what pytrees, gradients, requests and long programs cost in jaxmpi.

`make bench` runs it on 2 bound ranks.
"""

import functools
import importlib
import pathlib
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from _speed_worker import LEFT, RIGHT, Run, in_jit, in_python
from _timing import COMM, per_call, seconds
from jax import lax
from jax.extend import core
from mpi4py import MPI

import jaxmpi

TURNS = 9


def show(text: str) -> None:
  if COMM.rank == 0:
    print(text, flush=True)


def medians(makers: dict[str, Callable[[int], Run]]) -> list[float]:
  """Microseconds for each call."""
  return [1e6 * statistics.median(t) for t in per_call(makers, TURNS).values()]


def pytree() -> None:
  show("\nallreduce of 100 leaves of 4 floats, in microseconds")
  leaves = [jnp.zeros(4, jnp.float32) for _ in range(100)]
  by_leaf = functools.partial(jax.tree.map, jaxmpi.allreduce)
  negate = jax.jit(functools.partial(jax.tree.map, jnp.negative))
  ways: dict[str, Callable[..., Run]] = {
    "loop": in_jit,
    "call": lambda step, *args: in_python(jax.jit(step), *args),
    "eager": in_python,
  }
  for name, way in ways.items():
    tree, each, one, pure = medians(
      {
        "tree": functools.partial(way, jaxmpi.allreduce, leaves),
        "each": functools.partial(way, by_leaf, leaves),
        "one": functools.partial(way, jaxmpi.allreduce, jnp.stack(leaves)),
        "pure": functools.partial(way, negate, leaves),
      }
    )
    show(
      f"  {name:6} as a pytree {tree:.1f}, by leaf {each:.1f} "
      f"(ratio {tree / each:.3f}), as one array {one:.1f}; "
      f"negating the pytree, with no MPI, {pure:.1f}"
    )


def halo() -> None:
  show("\nGradient time over forward time, in examples/heat_inversion.py")
  sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
  heat: Any = importlib.import_module("heat_inversion")

  def repeated(f: Callable[..., Any], args: Any, calls: int) -> Run:
    return lambda: [f(*args) for _ in range(calls)][-1]

  for n in 53, 256:
    truth, start = heat.make_plate(n)
    grid = jaxmpi.Grid((n, n))
    mine, loss = grid.slices, functools.partial(heat.loss, grid=grid)
    args = truth[mine], start[:, *mine], start[:, *mine]
    alone = functools.partial(heat.misfit, pad=heat.pad_whole)
    programs: Any = jax.grad(loss), loss, jax.grad(alone), alone
    times = medians(
      {
        str(i): functools.partial(repeated, jax.jit(f), args)
        for i, f in enumerate(programs)
      }
    )
    with_mpi, without = times[0] / times[1], times[2] / times[3]
    show(
      f"  {n} by {n}: {with_mpi:.2f} with MPI, {without:.2f} for one block "
      f"with none (ratio {with_mpi / without:.2f})"
    )


def growth() -> None:
  show("\nMilliseconds for each operation, in programs of 100 and of 1,000")

  def cost(transform: Callable[..., Any], count: int) -> tuple[float, float]:
    def f(x: jax.Array) -> jax.Array:
      for _ in range(count // 2):
        x = jaxmpi.sendrecv(jnp.sin(jaxmpi.allreduce(x)), x, LEFT, RIGHT)
      return x.sum()

    start = time.process_time()
    lowered = jax.jit(transform(f)).lower(jnp.ones(4))
    traced = time.process_time()
    lowered.compile()
    compiled = time.process_time()
    return 1e3 * (traced - start) / count, 1e3 * (compiled - traced) / count

  for name, transform in {"forward": lambda f: f, "grad": jax.grad}.items():
    _, small, large = (cost(transform, count) for count in (10, 100, 1000))
    show(
      f"  {name:8} trace and lower {small[0]:.2f}, {large[0]:.2f}; "
      f"compile {small[1]:.2f}, {large[1]:.2f}"
    )


def requests() -> None:
  show("\nMicroseconds for each irecv and isend, with many posted at once")

  def post(_: None, x: jax.Array) -> tuple[None, Any]:
    return None, (jaxmpi.irecv(x, LEFT), jaxmpi.isend(x, RIGHT))

  def wait(_: None, pair: Any) -> tuple[None, jax.Array]:
    return None, jaxmpi.wait(pair)[0]

  def loss(xs: jax.Array) -> jax.Array:
    pairs = lax.scan(post, None, xs)[1]
    return (xs * lax.scan(wait, None, pairs, reverse=True)[1]).sum()

  gradient = jax.jit(jax.grad(loss))
  batches = [jnp.ones((count, 4)) for count in (2000, 20_000)]
  turns = [
    [1e6 * seconds(functools.partial(gradient, xs)) / len(xs) for xs in batches]
    for _ in range(1 + 5 * TURNS)
  ][1:]  # The first compiles.
  few, many = map(statistics.median, zip(*turns, strict=True))
  show(f"  grad, of 2,000 {few:.1f}, of 20,000 {many:.1f} ({many / few:.2f})")


def memory() -> None:
  def peak_after(calls: int) -> float:
    jax.block_until_ready(in_python(jaxmpi.allreduce, jnp.zeros(4), calls)())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

  before, after = peak_after(10_000), peak_after(1_000_000)
  show(f"Peak memory: {before:.1f} MiB, then {after:.1f} after a million calls")


def _messages(jaxpr: core.Jaxpr) -> Iterator[int]:
  """The bytes that this rank gives to each message, or gets from it."""
  for eqn in jaxpr.eqns:
    if eqn.primitive.name == "mpi" and eqn.params["op"].handler:
      avals: Any = eqn.invars[1].aval, eqn.outvars[1].aval
      # A receive is counted by its sender, and a copy is local.
      if type(eqn.params["op"]).__name__ not in ("Recv", "Copy"):
        yield max(a.size * a.dtype.itemsize for a in avals)
    for inner in core.jaxprs_in_params(eqn.params):
      yield from _messages(inner)


def messages() -> None:
  show("\nMessages and bytes for an operand of 1,000 bytes")
  programs: dict[str, Callable[[Any], Any]] = {
    "sendrecv": lambda x: jaxmpi.sendrecv(x, x, LEFT, RIGHT),
    "alltoall": jaxmpi.alltoall,
    "bcast": lambda x: jaxmpi.bcast(x, 0),
  }
  for op in "SUM", "MAX", "MIN", "PROD":
    reduce = functools.partial(jaxmpi.allreduce, op=getattr(MPI, op))
    programs[f"allreduce {op}"] = reduce
  x = jnp.ones((COMM.size, 250 // COMM.size), jnp.float32)
  for name, f in programs.items():
    forward, both = (
      list(_messages(jax.make_jaxpr(g)(x)))
      for g in (f, jax.grad(lambda x: f(x).sum()))
    )
    show(
      f"  {name:15} forward {len(forward)}, {sum(forward)}; "
      f"with the gradient {len(both)}, {sum(both)}"
    )


if __name__ == "__main__":
  # Memory is first, as a peak would hide it, and the halo last, as it sets x64.
  parts = [memory, messages, pytree, growth, requests, halo]
  for part in parts:
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
      part()
