"""mpi4py's communicators, as the compiled programs know them."""

import atexit
import collections
import ctypes
import dataclasses
import hashlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import jax
from mpi4py import MPI

from jaxmpi import _hashable, _jax, _native, _settings


@dataclasses.dataclass(frozen=True, eq=False)
class Communicator:
  """A communicator's slot in native/communicator.cc, and our place in it."""

  slot: int
  rank: int
  size: int


def find(comm: MPI.Intracomm, outlives_call: bool) -> Communicator:
  """Returns the one `Communicator` of `comm`. This does not communicate."""
  known: Any = comm.Get_attr(_COMMUNICATOR)
  communicator: Communicator = known or _register(comm)
  if communicator in _sole_user and (
    outlives_call
    or not _jax.is_eager()
    or _sole_user.get(communicator) != threading.get_ident()
  ):
    _sole_user.pop(communicator, None)
  return communicator


def _register(comm: MPI.Intracomm) -> Communicator:
  group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
  ranks = group.Translate_ranks(None, world)
  group.Free()
  world.Free()
  lineage: Any = comm.Get_attr(_LINEAGE)
  identity = repr((ranks, lineage and lineage.path)).encode()
  key = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
  try:
    communicator = _spare[comm.rank, comm.size].pop()
  except IndexError:
    communicator = Communicator(next(_slots), comm.rank, comm.size)
  world_ranks = (ctypes.c_int * comm.size)(*ranks)
  _native.library.jaxmpi_add_communicator(
    communicator.slot, comm.handle, comm.rank, comm.size, key, world_ranks
  )
  comm.Set_attr(_COMMUNICATOR, communicator)
  _live_slots.add(communicator.slot)
  _sole_user[communicator] = threading.get_ident()
  return communicator


def _on_free(comm: MPI.Comm, keyval: int, communicator: Communicator) -> None:
  jax.effects_barrier()
  _live_slots.discard(communicator.slot)
  _native.library.jaxmpi_remove_communicator(communicator.slot)
  if _sole_user.pop(communicator, None) == threading.get_ident():
    _spare[communicator.rank, communicator.size].append(communicator)


def _on_finalize(comm: MPI.Comm, keyval: int, value: None) -> None:
  jax.effects_barrier()
  while _live_slots:
    _native.library.jaxmpi_remove_communicator(_live_slots.pop())


@dataclasses.dataclass(frozen=True)
class _Lineage:
  """Which duplicate of which duplicate of COMM_WORLD a communicator is.

  Duplication is collective, so all ranks count alike. That tells communicators
  with the same ranks apart on the shadow, without a message.
  """

  path: tuple[int, ...]
  children: Iterator[int] = dataclasses.field(default_factory=itertools.count)


def _on_dup(comm: MPI.Comm, keyval: int, parent: _Lineage) -> _Lineage:
  return _Lineage((*parent.path, next(parent.children)))


_slots = itertools.count()
_live_slots: set[int] = set()
# If one thread alone has used a communicator, for blocking eager calls only,
# nothing can refer to it once that thread has freed it. The next one of the
# same rank and size takes over its slot, and so its compiled calls.
_sole_user: dict[Communicator, int] = {}
_spare: dict[tuple[int, int], list[Communicator]]
_spare = collections.defaultdict(list)
_COMMUNICATOR = MPI.Comm.Create_keyval(delete_fn=_on_free)
_LINEAGE = MPI.Comm.Create_keyval(copy_fn=_on_dup)
MPI.COMM_WORLD.Set_attr(_LINEAGE, _Lineage(()))
_native.load(MPI.COMM_WORLD.Dup(), _settings.CHECK, _settings.TIMEOUT)
# MPI_Finalize begins by deleting the attributes of COMM_SELF, the latest first,
# so this precedes native/finalize.cc. At exit, mpi4py calls MPI_Finalize only
# once Python has gone.
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_on_finalize), None)
atexit.register(jax.effects_barrier)

_hashable.hash_by_identity(MPI.Comm)
_hashable.hash_by_identity(MPI.Op)
DEFAULT = find(MPI.COMM_WORLD.Dup(), outlives_call=True)
WORLD_RANK = MPI.COMM_WORLD.rank


def is_live(communicator: Communicator) -> bool:
  return communicator.slot in _live_slots
