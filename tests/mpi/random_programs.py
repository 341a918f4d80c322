"""Random programs that communicate, and a twin that runs them in NumPy.

A program has a list of steps. Each rank holds four numbers, gives their squares
to each step, and mixes what it gets into them. A linear program gives the
numbers themselves, and mixes linearly.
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
DOMAINS = ("halo", "ghosts", "route")
WRAPPERS = {
  "plain": lambda f: f,
  "jit": jax.jit,
  "checkpoint": jax.checkpoint,
  "cond": lambda f: lambda x: jax.lax.cond(True, f, jnp.zeros_like, x),
  "loop": lambda f: lambda x: jax.lax.fori_loop(0, 1, lambda _, x: f(x), x),
}
COMBINE = {
  "SUM": np.add,
  "PROD": np.multiply,
  "MAX": lambda a, b: np.where(a.real > b.real, a, b),
  "MIN": lambda a, b: np.where(a.real < b.real, a, b),
}


@functools.cache
def communicators():
  """The default one, and four others with the same ranks in the same order."""
  world = MPI.COMM_WORLD
  grid = world.Create_cart([size, 1], reorder=False)
  return None, world.Split(), world.Split(), grid, grid.Sub([True, False])


class Collective(NamedTuple):
  name: str
  op: str
  root: int
  counts: list  # From each rank to each. The first row serves the others.
  wrappers: list  # For each rank.
  constant_on: int  # A rank whose operand is a constant, if in range.
  unused_on: int  # One that drops its result.
  comm: int
  replayed: bool  # Whether all ranks put it in `jaxmpi.checkpoint`.


class Message(NamedTuple):
  source: int
  dest: int
  tag: int
  any_tag: bool
  isend: bool
  receive: str  # "recv", "irecv", or a "late recv", just before the waits.
  delay: int  # How many more steps go by before the waits.
  comm: int
  copies: int  # Of the operand. With none, the message is empty.
  places: tuple  # Of the sender's wait and the receiver's, among their others.


class Program(NamedTuple):
  steps: list
  # "nonlinear", or for a linear program "vjp" or "linear_transpose".
  mode: str
  zeros: bool  # Whether a linear program's input, and so all its data, is 0.

  @property
  def linear(self):
    return self.mode != "nonlinear"


def programs(size, modes=("nonlinear", "nonlinear", "vjp", "linear_transpose")):
  comms = st.integers(0, 4)
  ranks = st.integers(0, size - 1)
  each = lambda values: st.lists(values, min_size=size, max_size=size)
  collective = st.builds(
    Collective,
    st.sampled_from(REDUCTIONS + MOVES + UNEVEN + DOMAINS),
    st.sampled_from(list(COMBINE)),
    ranks,
    each(each(st.integers(0, 3))),
    each(st.sampled_from(["plain"] * 3 + list(WRAPPERS))),
    st.integers(0, 3 * size),
    st.integers(0, 3 * size),
    comms,
    st.booleans(),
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
    comms,
    st.sampled_from([LARGE, 1, 0]),
    st.tuples(st.integers(0, 9), st.integers(0, 9)),
  )
  steps = st.lists(st.one_of(collective, message), min_size=2, max_size=5)
  return st.builds(_program, steps, st.sampled_from(modes), st.booleans())


def _program(steps, mode, zeros):
  """Makes the steps fit the mode, and leaves out what it cannot tell apart."""
  late = any(getattr(step, "receive", "") == "late recv" for step in steps)
  for i, step in enumerate(steps):
    if isinstance(step, Message):
      if step.receive == "late recv" or mode == "linear_transpose":
        step = step._replace(tag=10 + i)
      if late or mode == "linear_transpose":
        step = step._replace(any_tag=False)
    elif mode != "nonlinear":
      step = step._replace(op="SUM")
      # A constant whose call has no result here is linear only by agreement.
      if mode == "linear_transpose" and (
        step.constant_on == step.unused_on
        or step.name in ("reduce", "gather", "gatherv")
      ):
        step = step._replace(constant_on=-1)
    steps[i] = step
  return Program(steps, mode, zeros and mode != "nonlinear")


def given(program, x):
  return x if program.linear else x * x


def mixed(xp, program, x, y):
  """Depends on every element of `y`, and on their order."""
  weights = np.cos(np.arange(4 * y.size)).reshape(4, y.size)
  total = x + weights @ y.ravel()
  return total if program.linear else 0.6 + 0.4 * xp.sin(total)


def spread(x, rows):
  if rows == 0:  # A constant, as an index of no elements gives.
    return np.zeros((0, 4))
  return x * np.linspace(0.5, 1, rows)[:, None]


def operand(program, step, r, x):
  counts = step.counts[0]
  constant = np.linspace(0.3, 0.9, 4) * (not program.linear)
  x = constant if r == step.constant_on else given(program, x)
  rows = {
    "reduce_scatter": size,
    "alltoall": size,
    "scatter": size if r == step.root else None,
    "allgatherv": counts[r],
    "gatherv": counts[r],
    "scatterv": sum(counts) if r == step.root else counts[r],
    "alltoallv": sum(step.counts[r]),
    "halo": 1,
    "ghosts": 2,
    "route": counts[r],
  }.get(step.name)
  return x if rows is None else spread(x, rows)


def unspoilt(index, function):
  return function


def array_in(result):
  """Undoes what a mistake may have done to an operand."""
  (y,) = jax.tree.leaves(result)
  return y.astype(float).ravel()


def needed(step, r):
  """The rows that rank `r` reads, where each rank owns two."""
  return [(r + i + n) % (2 * size) for i, n in enumerate(step.counts[r]) if n]


def dests(step, r):
  ranks = (np.arange(step.counts[0][r]) + r + step.root) % (size + 1)
  return np.where(ranks < size, ranks, MPI.PROC_NULL)


def domain_function(step):
  """Making a plan is collective, so all ranks do it while they trace `run`."""
  comm = communicators()[step.comm]
  if step.name == "halo":
    periodic = step.root == 0, True
    return jaxmpi.Grid(
      (size, 4), periodic=periodic, dims=(size, 1), comm=comm, axes=(0, 1)
    ).pad
  if step.name == "ghosts":
    return jaxmpi.Ghosts([2 * rank, 2 * rank + 1], needed(step, rank)).gather
  if step.name == "route":
    return lambda y: jaxmpi.route(
      y, dests(step, rank), capacity=2 * size, comm=comm
    )[0]


def call(program, step, spoil, function, x):
  y, counts = operand(program, step, rank, x), step.counts[0]
  op, comm = getattr(MPI, step.op), communicators()[step.comm]
  if function:
    y = array_in(spoil(function)(y))
  elif step.name == "sendrecv":
    peers = (rank - step.root) % size, (rank + step.root) % size
    options = {"sendtag": 2, "recvtag": 2, "comm": comm}
    exchange = spoil(lambda y: jaxmpi.sendrecv(y, y, *peers, **options))
    y = array_in(exchange(jnp.tile(y, LARGE)))[-4:]
  else:
    arguments = {
      **dict.fromkeys(REDUCTIONS, (op,)),
      **dict.fromkeys(["bcast", "gather", "scatter"], (step.root,)),
      **dict.fromkeys(["gatherv", "scatterv"], (counts, step.root)),
      "reduce": (op, step.root),
      "allgatherv": (counts,),
      "alltoallv": (step.counts[rank], [row[rank] for row in step.counts]),
    }
    function, more = getattr(jaxmpi, step.name), arguments.get(step.name, ())
    y = array_in(spoil(lambda y: function(y, *more, comm=comm))(y))
  return x if rank == step.unused_on else mixed(jnp, program, x, y)


def when_due(program, i):
  """The step after which message `i` is waited for."""
  return min(i + program.steps[i].delay, len(program.steps) - 1)


def place(program, i, r):
  """Ranks wait in any order, once they have made their late receives."""
  step = program.steps[i]
  if r == step.dest and step.receive == "late recv":
    return -1, i
  return step.places[r == step.dest], i


def post(program, i, spoil, x):
  """Begins this rank's end of message `i`, and returns what finishes it."""
  step = program.steps[i]
  options = {"tag": step.tag, "comm": communicators()[step.comm]}
  if rank == step.source:
    blocks = not step.isend and step.receive != "late recv"
    send = jaxmpi.send if blocks else jaxmpi.isend
    y = jnp.tile(given(program, x), step.copies)
    request = spoil(lambda y: send(y, step.dest, **options))(y)
    return lambda: jaxmpi.wait(request)
  like = np.zeros(4 * step.copies)
  options["tag"] = MPI.ANY_TAG if step.any_tag else step.tag
  if step.receive != "irecv":
    return lambda: spoil(lambda y: jaxmpi.recv(y, step.source, **options))(like)
  request = spoil(lambda y: jaxmpi.irecv(y, step.source, **options))(like)
  return lambda: jaxmpi.wait(request)


def run(program, x, spoil=unspoilt):
  """This rank's part. `spoil` may change the function of any step."""
  due = collections.defaultdict(list)
  for i, step in enumerate(program.steps):
    spoil_step = functools.partial(spoil, i)
    if isinstance(step, Collective):
      f = functools.partial(
        call, program, step, spoil_step, domain_function(step)
      )
      f = jaxmpi.checkpoint(f) if step.replayed else f
      x = WRAPPERS[step.wrappers[rank]](f)(x)
    elif rank in (step.source, step.dest):
      finish = post(program, i, spoil_step, x)
      if rank == step.dest and step.receive == "recv":
        due[i].append(((-2, i), finish))
      else:
        due[when_due(program, i)].append((place(program, i, rank), finish))
    for _, finish in sorted(due[i]):
      if (y := finish()) is not None:
        x = mixed(jnp, program, x, array_in(y)[-4:])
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
    case "halo":
      rows = np.pad(
        np.concatenate(ys),
        [(1, 1), (0, 0)],
        "constant" if step.root else "wrap",
      )
      return np.pad(rows[r : r + 3], [(0, 0), (1, 1)], "wrap")
    case "ghosts":
      return np.concatenate(ys)[needed(step, r)]
    case "route":
      rows = np.concatenate([y[dests(step, s) == r] for s, y in enumerate(ys)])
      return np.pad(rows, [(0, 2 * size - len(rows)), (0, 0)])
    case "alltoallv":
      return np.concatenate([cut(*pair) for pair in enumerate(step.counts)])


def twin(program, xs):
  """Every rank's result. It takes complex numbers, to give derivatives."""
  xs, due = list(xs), collections.defaultdict(list)
  for i, step in enumerate(program.steps):
    if isinstance(step, Collective):
      ys = [operand(program, step, r, x) for r, x in enumerate(xs)]
      for r in set(range(size)) - {step.unused_on}:
        xs[r] = mixed(np, program, xs[r], twin_result(step, ys, r))
    else:
      y = given(program, xs[step.source])[: 4 * step.copies]
      if step.receive == "recv":
        due[i].append(((-2, i), step.dest, y))
      else:
        order = place(program, i, step.dest)
        due[when_due(program, i)].append((order, step.dest, y))
    for _, r, y in sorted(due[i]):
      xs[r] = mixed(np, program, xs[r], y)
  return np.stack(xs)
