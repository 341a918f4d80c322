"""What a call has in common with all the messages that derive from it."""

import enum
import operator
from typing import Any, NamedTuple

import jax
from mpi4py import MPI

from jaxmpi import _communicator
from jaxmpi._communicator import Communicator


class Role(enum.IntEnum):
  """Why a message is sent. As Role in native/call.h."""

  PRIMAL = 0
  TANGENT = 1
  BACKWARD = 2
  REPLAY = 3


class Site(NamedTuple):
  name: str  # The function that the user called.
  comm: Communicator
  role: Role = Role.PRIMAL

  def __repr__(self) -> str:
    return f"{self.name}({self.role.name.lower()}, comm={self.comm.slot})"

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


def call_site(name: str, comm: MPI.Intracomm | None) -> Site:
  """Checks the communicator that the user gave to the function `name`."""
  rank = _communicator.WORLD_RANK
  if not _communicator.is_live(_communicator.DEFAULT):
    raise RuntimeError(_fault(name, rank, "MPI to be running", "it finalized"))
  if comm is None:
    return Site(name, _communicator.DEFAULT)
  if isinstance(comm, MPI.Comm) and not comm:
    found = "one that was freed, or COMM_NULL"
    raise ValueError(_fault(name, rank, "a live communicator", found))
  if not isinstance(comm, MPI.Intracomm):
    expected = "an intracommunicator of mpi4py as comm"
    raise TypeError(_fault(name, rank, expected, type(comm).__name__))
  return Site(name, _communicator.find(comm))


def _fault(
  name: str, rank: int, expected: str, found: object, advice: str = ""
) -> str:
  text = f"expected {expected}, but found {found}. {advice}"
  return f"jaxmpi.{name} on rank {rank}: {text}".rstrip()
