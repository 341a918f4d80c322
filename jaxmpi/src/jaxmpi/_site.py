"""What a call has in common with all the messages that derive from it."""

import enum
import operator
import os
from typing import Any, NamedTuple, Self

import jax
from jax.extend import source_info_util
from mpi4py import MPI

from jaxmpi import _communicator, _jax, _settings
from jaxmpi._communicator import Communicator

_DIAGNOSING = _settings.CHECK or _settings.TIMEOUT > 0
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)


class Role(enum.IntEnum):
  """Why a message is sent. As Role in native/call.h."""

  PRIMAL = 0
  TANGENT = 1
  BACKWARD = 2
  REPLAY = 3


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
    return f"{self.name}({self.role.name.lower()}, comm={self.comm.slot})"

  def noting(self, **facts: Any) -> Self:
    return self._replace(notes=self.notes and self.notes._replace(**facts))

  def carrying(self, x: Any, rows: bool) -> Self:
    """Notes the operand. With `rows`, its leading axis may differ by rank."""
    if self.notes is None:
      return self
    return self.noting(
      operand=", ".join(
        f"{a.dtype}[{','.join(map(str, a.shape[rows:]))}]"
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

  def check_rows(self, x: Any, rows: int, why: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(x):
      if leaf.shape[:1] != (rows,):
        where = f" at x{jax.tree_util.keystr(path)}" if path else ""
        expected = f"a leading axis of length {rows}, {why}"
        raise ValueError(self.fault(expected, f"shape {leaf.shape}{where}"))


def call_site(
  name: str, comm: MPI.Intracomm | None, outlives_call: bool = False
) -> Site:
  """Checks the communicator that the user gave to the function `name`."""
  rank = _communicator.WORLD_RANK
  if not _communicator.is_live(_communicator.DEFAULT):
    raise RuntimeError(_fault(name, rank, "MPI to be running", "it finalized"))
  notes = Notes(_user_line()) if _DIAGNOSING else None
  if comm is None:
    return Site(name, _communicator.DEFAULT, Role.PRIMAL, notes)
  if isinstance(comm, MPI.Comm) and not comm:
    found = "one that was freed, or COMM_NULL"
    raise ValueError(_fault(name, rank, "a live communicator", found))
  if not isinstance(comm, MPI.Intracomm):
    expected = "an intracommunicator of mpi4py as comm"
    raise TypeError(_fault(name, rank, expected, type(comm).__name__))
  return Site(name, _communicator.find(comm, outlives_call), Role.PRIMAL, notes)


def _user_line() -> str:
  frame = _jax.user_frame(source_info_util.current().traceback)
  return f"{frame.file_name}:{frame.start_line}" if frame else "an unknown line"


def _fault(
  name: str, rank: int, expected: str, found: object, advice: str = ""
) -> str:
  text = f"expected {expected}, but found {found}. {advice}"
  return f"jaxmpi.{name} on rank {rank}: {text}".rstrip()
