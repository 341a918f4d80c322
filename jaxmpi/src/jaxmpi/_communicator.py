"""mpi4py's communicators, as the compiled programs know them."""

import atexit
import ctypes
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from mpi4py import MPI

from jaxmpi import _hashable, _native, _settings


@dataclasses.dataclass(frozen=True, eq=False)
class Communicator:
  """A communicator's slot in native/communicator.cc, and our place in it."""

  slot: int
  rank: int
  size: int


def find(comm: MPI.Intracomm) -> Communicator:
  """Returns the one `Communicator` of `comm`. This does not communicate."""
  known: Any = comm.Get_attr(_COMMUNICATOR)
  return known or _register(comm)


def _register(comm: MPI.Intracomm) -> Communicator:
  group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
  ranks = group.Translate_ranks(None, world)
  group.Free()
  world.Free()
  lineage: Any = comm.Get_attr(_LINEAGE)
  identity = repr((ranks, lineage and lineage.path)).encode()
  key = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
  slot = _native.library.jaxmpi_add_communicator(
    comm.handle, comm.rank, comm.size, key, (ctypes.c_int * comm.size)(*ranks)
  )
  communicator = Communicator(slot, comm.rank, comm.size)
  comm.Set_attr(_COMMUNICATOR, communicator)
  _live_slots.add(slot)
  return communicator


def _on_free(comm: MPI.Comm, keyval: int, communicator: Communicator) -> None:
  jax.effects_barrier()
  _live_slots.discard(communicator.slot)
  _native.library.jaxmpi_remove_communicator(communicator.slot)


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


_live_slots: set[int] = set()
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
DEFAULT = find(MPI.COMM_WORLD.Dup())
WORLD_RANK = MPI.COMM_WORLD.rank


def is_live(communicator: Communicator) -> bool:
  return communicator.slot in _live_slots
