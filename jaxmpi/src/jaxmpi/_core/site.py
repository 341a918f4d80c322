"""What a call has in common with all the messages that derive from it."""

import operator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from mpi4py import MPI

from jaxmpi._runtime import communicators, jax_internals, settings
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Role


class Contents(NamedTuple):
  """What a call carries: one dtype's share of the user's pytree."""

  text: str = ""  # The whole pytree, as the other ranks must have it.
  dtype: Any = None  # The user's. It may travel as a wider one.
  sizes: tuple[int, ...] = ()  # Of each leaf in a row.
  # The shape that a row has in the user's program, if it is a single leaf.
  row_shape: tuple[int, ...] | None = None

  def __repr__(self) -> str:
    return repr(self.text)

  @property
  def flags_shape(self) -> tuple[int, ...]:
    """That of an array with an element for each leaf."""
    return (len(self.sizes),) if len(self.sizes) > 1 else ()


class Site(NamedTuple):
  name: str  # The function that the user called.
  comm: Communicator
  # The user's file and line. Only a diagnostic setting fills it in, as it keeps
  # equal calls from sharing a program.
  source: str = ""
  role: Role = Role.PRIMAL
  order: int = 0  # How many times the call has been differentiated.
  contents: Contents = Contents()
  context: str = ""  # What else the ranks must agree on, such as their grid.
  # It is in a while_loop whose steps are replayed. Its peer's must be too.
  looped: bool = False

  def __repr__(self) -> str:
    return f"{self.name}({self.role.name.lower()}, comm={self.comm.id})"

  def fault(self, expected: str, found: object, advice: str = "") -> str:
    """The text of an error."""
    return _fault(self.name, self.comm.rank, expected, found, advice)

  def integer(self, what: str, value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
      advice = "Make it a static argument of jit, or close over it."
      raise TypeError(self.fault(f"a static {what}", "a traced one", advice))
    try:
      return operator.index(value)
    except TypeError:
      fault = self.fault(f"an integer as {what}", repr(value))
      raise TypeError(fault) from None

  def root(self, value: Any) -> int:
    root = self.integer("root", value)
    if not 0 <= root < self.comm.size:
      raise ValueError(self.fault(f"root from 0 to {self.comm.size - 1}", root))
    return root

  def check_rows(self, x: Any, count: int, why: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(x):
      if leaf.shape[:1] != (count,):
        where = f" at x{jax.tree_util.keystr(path)}" if path else ""
        expected = f"a leading axis of length {count}, {why}"
        raise ValueError(self.fault(expected, f"shape {leaf.shape}{where}"))


def call_site(
  name: str, comm: MPI.Intracomm | None, outlives_call: bool = False
) -> Site:
  """Checks the communicator that the user gave to the function `name`."""
  rank = communicators.world_rank
  if not communicators.running:
    raise RuntimeError(_fault(name, rank, "MPI to be running", "it finalized"))
  source = _user_line() if settings.check or settings.timeout else ""
  if comm is None:
    return Site(name, communicators.default, source)
  if isinstance(comm, MPI.Comm) and not comm:
    found = "one that was freed, or COMM_NULL"
    raise ValueError(_fault(name, rank, "a live communicator", found))
  if not isinstance(comm, MPI.Intracomm):
    expected = "an intracommunicator of mpi4py as comm"
    raise TypeError(_fault(name, rank, expected, type(comm).__name__))
  return Site(name, communicators.find(comm, outlives_call), source)


def _user_line() -> str:
  frame = jax_internals.user_frame(source_info_util.current().traceback)
  return f"{frame.file_name}:{frame.start_line}" if frame else "an unknown line"


def _fault(
  name: str, rank: int, expected: str, found: object, advice: str = ""
) -> str:
  text = f"expected {expected}, but found {found}. {advice}"
  return f"jaxmpi.{name} on rank {rank}: {text}".rstrip()
