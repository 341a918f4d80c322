"""Names that all ranks give a communicator, without a message.

MPI has none. But making a communicator is collective, so all ranks of its
parent count the parent's children alike.
"""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from mpi4py import MPI

from jaxmpi._runtime import attributes

_keyval: int


def _counters() -> dict[Hashable, Iterator[int]]:
  return collections.defaultdict(itertools.count)


@dataclasses.dataclass(frozen=True)
class Lineage:
  name: bytes
  _children: dict[Hashable, Iterator[int]] = dataclasses.field(
    default_factory=_counters
  )

  def child(self, makers: Hashable = None) -> "Lineage":
    """The next one. `makers` says who makes it, if not all ranks do."""
    place = repr((makers, next(self._children[makers]))).encode()
    return Lineage(hashlib.blake2b(self.name + place, digest_size=16).digest())


def start(world: MPI.Intracomm) -> None:
  """From now on, a duplicate gets its lineage from MPI, whoever makes it."""
  global _keyval
  _keyval = attributes.new_keyval(
    copy_fn=lambda comm, keyval, parent: parent.child()
  )
  give(MPI.COMM_SELF, Lineage(b"self"))
  give(world, Lineage(b"world"))


def of(comm: MPI.Comm) -> Lineage | None:
  """None if it descends from one made before the import, or outside Python."""
  lineage: Any = comm.Get_attr(_keyval)
  return lineage


def give(comm: MPI.Comm, lineage: Lineage) -> None:
  comm.Set_attr(_keyval, lineage)
