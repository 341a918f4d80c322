"""What a call has in common with all the messages that derive from it."""

import operator
from typing import Any, NamedTuple, Self

import jax
from jax.extend import source_info_util
from mpi4py import MPI

from jaxmpi._runtime import communicators, jax_internals, settings
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Role


class Notes(NamedTuple):
  """For diagnostics only, as they keep equal calls from sharing a program."""

  source: str  # The user's file and line.
  operand: str = ""  # The dtypes and shapes that all ranks must share.
  differentiated: bool = False


class Site(NamedTuple):
  name: str  # The function that the user called.
  comm: Communicator
  role: Role = Role.PRIMAL
  notes: Notes | None = None
  # The shape that a row has in the user's program, if it is a single leaf.
  row_shape: tuple[int, ...] | None = None

  def __repr__(self) -> str:
    return f"{self.name}({self.role.name.lower()}, comm={self.comm.id})"

  def noting(self, **facts: Any) -> Self:
    return self._replace(notes=self.notes and self.notes._replace(**facts))

  def carrying(self, x: Any, *, split: bool) -> Self:
    """Notes the operand. If `split`, its leading axis may differ by rank."""
    if self.notes is None:
      return self
    return self.noting(
      operand=", ".join(
        f"{a.dtype}[{','.join(map(str, a.shape[split:]))}]"
        for a in jax.tree.leaves(x)
        if a.dtype != jax.dtypes.float0
      )
    )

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
  if not communicators.is_live(communicators.default):
    raise RuntimeError(_fault(name, rank, "MPI to be running", "it finalized"))
  notes = Notes(_user_line()) if settings.check or settings.timeout else None
  if comm is None:
    return Site(name, communicators.default, Role.PRIMAL, notes)
  if isinstance(comm, MPI.Comm) and not comm:
    found = "one that was freed, or COMM_NULL"
    raise ValueError(_fault(name, rank, "a live communicator", found))
  if not isinstance(comm, MPI.Intracomm):
    expected = "an intracommunicator of mpi4py as comm"
    raise TypeError(_fault(name, rank, expected, type(comm).__name__))
  return Site(name, communicators.find(comm, outlives_call), Role.PRIMAL, notes)


def _user_line() -> str:
  frame = jax_internals.user_frame(source_info_util.current().traceback)
  return f"{frame.file_name}:{frame.start_line}" if frame else "an unknown line"


def _fault(
  name: str, rank: int, expected: str, found: object, advice: str = ""
) -> str:
  text = f"expected {expected}, but found {found}. {advice}"
  return f"jaxmpi.{name} on rank {rank}: {text}".rstrip()
