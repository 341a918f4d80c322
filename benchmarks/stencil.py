"""One job of speed.py: times a stencil step whose halos a library exchanges.

usage: mpiexec -n 2 -bind-to core python benchmarks/stencil.py LIBRARY

LIBRARY is jaxmpi, mpi4jax or shard_map. Each rank has a block of 512² or 128³
cells of a periodic grid. A time is over that of the same step on one such block
that wraps around, with no MPI, which both ranks run at once.
"""

import functools
import importlib
import socket
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from _timing import COMM, per_call
from jax import Array, lax
from jax.sharding import PartitionSpec

type Map = Callable[[Array], Array]

PEER = 1 - COMM.rank
TURNS = 9


def update(u: Array) -> Array:
  """A step of diffusion. The result's ghost cells are zeros."""
  inner = (slice(1, -1),) * u.ndim
  around = [
    u[*inner[:axis], part, *inner[axis + 1 :]]
    for axis in range(u.ndim)
    for part in (slice(None, -2), slice(2, None))
  ]
  return jnp.pad(0.1 * sum(around) + (1 - 0.2 * u.ndim) * u[inner], 1)


def by_hand(swap: Callable[[Array, int], Array], u: Array) -> Array:
  """Fills the ghosts by slices and updates. `swap` takes a face to the peer."""
  for axis in range(u.ndim):
    for tag, (ghost, edge) in enumerate([(0, -2), (-1, 1)]):
      face = u[*[slice(None)] * axis, edge]
      u = u.at[*[slice(None)] * axis, ghost].set(
        face if axis else swap(face, tag)
      )
  return u


def simulation(exchange: Map, steps: int, gradient: bool) -> Map:
  run = lambda u: lax.fori_loop(0, steps, lambda _, u: update(exchange(u)), u)
  return jax.grad(lambda u: jnp.sum(run(u) ** 2)) if gradient else run


def start_jax_across_ranks() -> None:
  with socket.socket() as unused:
    unused.bind(("localhost", 0))
    port = COMM.bcast(unused.getsockname()[1])
  address = f"localhost:{port}"
  jax.distributed.initialize(
    address, 2, COMM.rank, coordinator_bind_address=address
  )


def contender(name: str, u: np.ndarray, gradient: bool, steps: int) -> Any:
  block = tuple(n - 2 for n in u.shape)
  if name == "shard_map":
    mesh, spec = jax.make_mesh((2,), ("x",)), PartitionSpec("x")
    shift = lambda face, _: lax.ppermute(face, "x", [(0, 1), (1, 0)])
    run = simulation(functools.partial(by_hand, shift), steps, gradient)
    run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    whole = jax.make_array_from_process_local_data(
      jax.NamedSharding(mesh, spec), u
    )
    run = jax.jit(run)
    return lambda: run(whole).addressable_data(0)
  exchange: Map
  if name == "jaxmpi":
    dims = 2, *[1] * (u.ndim - 1)
    shape = np.multiply(block, dims)
    exchange = (
      importlib.import_module(name)
      .Grid(shape, periodic=True, dims=dims)
      .exchange
    )
  elif name == "mpi4jax":
    sendrecv = importlib.import_module(name).sendrecv
    swap = lambda x, tag: sendrecv(x, x, PEER, PEER, sendtag=tag, recvtag=tag)
    exchange = functools.partial(by_hand, swap)
  elif name == "wrapped":
    exchange = functools.partial(by_hand, lambda face, _: face)
  else:
    exchange = lambda u: u
  return functools.partial(
    jax.jit(simulation(exchange, steps, gradient)), jnp.asarray(u)
  )


def main(name: str) -> None:
  if name == "shard_map":
    start_jax_across_ranks()
  for block in (512, 512), (128, 128, 128):
    # All blocks are equal, so each result must be that of one that wraps.
    u = (
      np.random.default_rng(0)
      .uniform(1, 2, np.add(block, 2))
      .astype(np.float32)
    )
    for gradient in False, True:
      makers = {
        who: functools.partial(contender, who, u, gradient)
        for who in (name, "wrapped", "no halo")
      }
      np.testing.assert_allclose(
        makers[name](2)(), makers["wrapped"](2)(), 1e-4
      )
      ours, *others = per_call(dict(makers), TURNS).values()
      ratios = [statistics.median(np.divide(ours, times)) for times in others]
      if COMM.rank == 0:
        print(
          f"{name}, {' x '.join(map(str, block))}, "
          f"{'gradient' if gradient else 'forward'}: "
          f"{1e6 * statistics.median(ours):.0f} us a step, "
          f"{ratios[0]:.2f} of one block that wraps, "
          f"{ratios[1]:.2f} of one with no halo",
          flush=True,
        )


if __name__ == "__main__":
  main(*sys.argv[1:])
