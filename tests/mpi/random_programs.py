"""Random programs that communicate, and a twin that runs them in NumPy.

A program is a list of steps. Each rank holds four numbers, gives their squares
to each step, and mixes what it gets into them.
"""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import MPI, jaxmpi, rank, size
from hypothesis import strategies as st

LARGE = 1 << 14  # Copies of an operand that MPI will not buffer.
REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan")
MOVES = ("bcast", "gather", "scatter", "allgather", "alltoall", "sendrecv")
UNEVEN = ("allgatherv", "gatherv", "scatterv", "alltoallv")
WRAPPERS = {
  "plain": lambda f: f,
  "jit": jax.jit,
  "checkpoint": jax.checkpoint,
  "cond": lambda f: lambda x: jax.lax.cond(x[0] < 9, f, jnp.zeros_like, x),
  "loop": lambda f: lambda x: jax.lax.fori_loop(0, 1, lambda _, x: f(x), x),
}
COMBINE = {
  "SUM": np.add,
  "PROD": np.multiply,
  "MAX": lambda a, b: np.where(a.real > b.real, a, b),
  "MIN": lambda a, b: np.where(a.real < b.real, a, b),
}


class Collective(NamedTuple):
  name: str
  op: str
  root: int
  counts: list  # From each rank to each. The first row serves the others.
  wrappers: list  # For each rank.
  constant_on: int  # A rank whose operand is a constant, if in range.
  unused_on: int  # One that drops its result.


class Message(NamedTuple):
  source: int
  dest: int
  tag: int
  any_tag: bool
  isend: bool
  receive: str  # "recv", "irecv", or a "late recv", just before the waits.
  delay: int  # How many more steps go by before the waits.


def programs():
  ranks = st.integers(0, size - 1)
  each = lambda values: st.lists(values, min_size=size, max_size=size)
  collective = st.builds(
    Collective,
    st.sampled_from(REDUCTIONS + MOVES + UNEVEN),
    st.sampled_from(list(COMBINE)),
    ranks,
    each(each(st.integers(0, 3))),
    each(st.sampled_from(["plain"] * 3 + list(WRAPPERS))),
    st.integers(0, 3 * size),
    st.integers(0, 3 * size),
  )
  message = st.builds(
    lambda source, step, *rest: Message(source, (source + step) % size, *rest),
    ranks,
    st.integers(1, size - 1),
    st.integers(0, 1),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["recv", "irecv", "late recv"]),
    st.integers(0, 2),
  )
  return st.lists(st.one_of(collective, message), min_size=2, max_size=3)


def mixed(xp, x, y):
  """Depends on every element of `y`, and on their order."""
  weights = np.cos(np.arange(4 * y.size)).reshape(4, y.size)
  return 0.6 + 0.4 * xp.sin(x + weights @ y.ravel())


def spread(x, rows):
  return x * np.linspace(0.5, 1, rows)[:, None]


def operand(step, r, x):
  counts = step.counts[0]
  x = np.linspace(0.3, 0.9, 4) if r == step.constant_on else x * x
  rows = {
    "reduce_scatter": size,
    "alltoall": size,
    "scatter": size if r == step.root else None,
    "allgatherv": counts[r],
    "gatherv": counts[r],
    "scatterv": sum(counts) if r == step.root else counts[r],
    "alltoallv": sum(step.counts[r]),
  }.get(step.name)
  return x if rows is None else spread(x, rows)


def call(step, x):
  y, op, counts = operand(step, rank, x), getattr(MPI, step.op), step.counts[0]
  if step.name == "sendrecv":
    y = jnp.tile(y, LARGE)
    peers = (rank - step.root) % size, (rank + step.root) % size
    y = jaxmpi.sendrecv(y, y, *peers, sendtag=2, recvtag=2)[-4:]
  else:
    arguments = {
      **dict.fromkeys(REDUCTIONS, (op,)),
      **dict.fromkeys(["bcast", "gather", "scatter"], (step.root,)),
      **dict.fromkeys(["gatherv", "scatterv"], (counts, step.root)),
      "reduce": (op, step.root),
      "allgatherv": (counts,),
      "alltoallv": (step.counts[rank], [row[rank] for row in step.counts]),
    }
    y = getattr(jaxmpi, step.name)(y, *arguments.get(step.name, ()))
  return x if rank == step.unused_on else mixed(jnp, x, y)


def run(program, x):
  """This rank's part."""
  late = any(getattr(step, "receive", "") == "late recv" for step in program)
  due, like = collections.defaultdict(list), np.zeros(4 * LARGE)
  for i, step in enumerate(program):
    if isinstance(step, Collective):
      x = WRAPPERS[step.wrappers[rank]](functools.partial(call, step))(x)
    elif rank in (step.source, step.dest):
      later = due[min(i + step.delay, len(program) - 1)]
      tag = 10 + i if step.receive == "late recv" else step.tag
      if rank == step.source:
        blocks = not step.isend and step.receive != "late recv"
        send = jaxmpi.send if blocks else jaxmpi.isend
        request = send(jnp.tile(x * x, LARGE), step.dest, tag=tag)
        later.append(functools.partial(jaxmpi.wait, request))
      else:
        tag = MPI.ANY_TAG if step.any_tag and not late else tag
        if step.receive == "irecv":
          request = jaxmpi.irecv(like, step.source, tag=tag)
          later.append(functools.partial(jaxmpi.wait, request))
        elif step.receive == "recv":
          x = mixed(jnp, x, jaxmpi.recv(like, step.source, tag=tag)[-4:])
        else:
          later.append(
            functools.partial(jaxmpi.recv, like, step.source, tag=tag)
          )
    for finish in reversed(due[i]):
      if (y := finish()) is not None:
        x = mixed(jnp, x, y[-4:])
  return x


def twin_result(step, ys, r):
  combined = lambda ys: functools.reduce(COMBINE[step.op], ys)
  cut = lambda s, counts: np.split(ys[s], np.cumsum(counts))[r]
  if step.name in ("reduce", "gather", "gatherv") and r != step.root:
    return ys[r]
  match step.name:
    case "allreduce" | "reduce":
      return combined(ys)
    case "reduce_scatter":
      return combined(ys)[r]
    case "scan":
      return combined(ys[: r + 1])
    case "bcast":
      return ys[step.root]
    case "scatter":
      return ys[step.root][r]
    case "gather" | "allgather" | "gatherv" | "allgatherv":
      return np.concatenate(ys)
    case "alltoall":
      return np.stack(ys)[:, r]
    case "sendrecv":
      return ys[r - step.root]
    case "scatterv":
      return cut(step.root, step.counts[0])
    case "alltoallv":
      return np.concatenate([cut(*pair) for pair in enumerate(step.counts)])


def twin(program, xs):
  """Every rank's result. It takes complex numbers, to give derivatives."""
  xs, due = list(xs), collections.defaultdict(list)
  for i, step in enumerate(program):
    if isinstance(step, Collective):
      ys = [operand(step, r, x) for r, x in enumerate(xs)]
      for r in set(range(size)) - {step.unused_on}:
        xs[r] = mixed(np, xs[r], twin_result(step, ys, r))
    elif step.receive == "recv":
      xs[step.dest] = mixed(np, xs[step.dest], xs[step.source] ** 2)
    else:
      when = min(i + step.delay, len(program) - 1)
      due[when].append((step.dest, xs[step.source] ** 2))
    for r, y in reversed(due[i]):
      xs[r] = mixed(np, xs[r], y)
  return np.stack(xs)
