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

from jaxmpi._runtime import jax_internals
from jaxmpi._runtime.library import native


@dataclasses.dataclass(frozen=True, eq=False)
class Communicator:
  """A communicator's id in the C++ library, and our place in it."""

  id: int
  rank: int
  size: int


default: Communicator
world_rank: int
_communicator_key: int  # Of the attributes that MPI keeps for us.
_lineage_key: int
_ids = itertools.count()
_live_ids: set[int] = set()
# If one thread alone has used a communicator, for blocking eager calls only,
# nothing can refer to it once that thread has freed it. The next one of the
# same rank and size takes over its id, and so its compiled calls.
_sole_user: dict[Communicator, int] = {}
_spare: dict[tuple[int, int], list[Communicator]]
_spare = collections.defaultdict(list)


def track() -> None:
  """Has MPI tell us when a communicator is duplicated or freed."""
  global world_rank, _communicator_key, _lineage_key
  world_rank = MPI.COMM_WORLD.rank
  _communicator_key = MPI.Comm.Create_keyval(delete_fn=_on_free)
  _lineage_key = MPI.Comm.Create_keyval(copy_fn=_on_dup)
  MPI.COMM_WORLD.Set_attr(_lineage_key, _Lineage(()))


def release_at_finalize() -> None:
  """Lets running calls finish before MPI ends.

  MPI_Finalize begins by deleting the attributes of COMM_SELF, the latest first.
  So call this after `jaxmpi_start`, whose own attribute must go last.
  """
  MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_on_finalize), None)
  # At exit, mpi4py calls MPI_Finalize only once Python has gone.
  atexit.register(jax.effects_barrier)


def set_default(comm: MPI.Intracomm) -> None:
  global default
  default = find(comm, outlives_call=True)


def is_live(communicator: Communicator) -> bool:
  return communicator.id in _live_ids


def find(comm: MPI.Intracomm, outlives_call: bool) -> Communicator:
  """Returns the one `Communicator` of `comm`. This does not communicate."""
  known: Any = comm.Get_attr(_communicator_key)
  communicator: Communicator = known or _register(comm)
  if communicator in _sole_user and (
    outlives_call
    or not jax_internals.is_eager()
    or _sole_user.get(communicator) != threading.get_ident()
  ):
    _sole_user.pop(communicator, None)
  return communicator


def _register(comm: MPI.Intracomm) -> Communicator:
  group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
  ranks = group.Translate_ranks(None, world)
  group.Free()
  world.Free()
  lineage: Any = comm.Get_attr(_lineage_key)
  identity = repr((ranks, lineage and lineage.path)).encode()
  key = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
  try:
    communicator = _spare[comm.rank, comm.size].pop()
  except IndexError:
    communicator = Communicator(next(_ids), comm.rank, comm.size)
  world_ranks = (ctypes.c_int * comm.size)(*ranks)
  native.jaxmpi_add_communicator(
    communicator.id, comm.handle, comm.rank, comm.size, key, world_ranks
  )
  comm.Set_attr(_communicator_key, communicator)
  _live_ids.add(communicator.id)
  _sole_user[communicator] = threading.get_ident()
  return communicator


def _on_free(comm: MPI.Comm, keyval: int, communicator: Communicator) -> None:
  jax.effects_barrier()
  _live_ids.discard(communicator.id)
  native.jaxmpi_remove_communicator(communicator.id)
  if _sole_user.pop(communicator, None) == threading.get_ident():
    _spare[communicator.rank, communicator.size].append(communicator)


def _on_finalize(comm: MPI.Comm, keyval: int, value: None) -> None:
  jax.effects_barrier()
  while _live_ids:
    native.jaxmpi_remove_communicator(_live_ids.pop())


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
