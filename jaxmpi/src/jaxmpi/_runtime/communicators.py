"""mpi4py's communicators, as the compiled programs know them."""

import atexit
import collections
import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import itertools
import sys
import threading
from typing import Any

from mpi4py import MPI

from jaxmpi._runtime import attributes, jax_internals, lineages, queued
from jaxmpi._runtime.library import native


@dataclasses.dataclass(frozen=True, eq=False)
class Communicator:
  """A communicator's id in the C++ library, and our place in it."""

  id: int
  rank: int
  size: int
  # What is of no use once it is freed, unless another takes over its id.
  cache: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)


@dataclasses.dataclass
class Record:
  """A communicator that we have seen, in a call of ours or of mpi4py's."""

  address: int  # In the C++ library.
  world_ranks: list[int]
  # None until a call of ours names it. Ids then go in that order, so others
  # that a run makes do not change what the compilation cache holds.
  communicator: Communicator | None = None


default: Communicator
whole_world: MPI.Intracomm  # COMM_WORLD, or our part of it. See world.py.
_private: MPI.Intracomm  # Its duplicate, which is the default one.
running = False  # From import until MPI is finalized.
world_rank: int
records: dict[int, Record] = {}  # By handle, of the communicators that live.
_world: MPI.Group
_keyval: int
_ids = itertools.count()
_lock = threading.RLock()
# If one thread alone has used a communicator, for blocking eager calls only,
# nothing can refer to it once that thread has freed it. The next one of the
# same rank and size takes over its id, and so its compiled calls.
_sole_user: dict[Communicator, int] = {}
_spare: dict[tuple[int, int], list[Communicator]]
_spare = collections.defaultdict(list)


def track(world: MPI.Intracomm) -> None:
  """Has MPI tell us when a communicator is freed, and makes the default one."""
  global world_rank, _world, _keyval, default, running, whole_world, _private
  world_rank, _world = world.rank, world.Get_group()
  _keyval = attributes.new_keyval(delete_fn=_on_free)
  lineages.start(world)
  whole_world, _private = world, world.Dup()
  _register(_private, is_default=True)
  default = find(_private, outlives_call=True)
  enrol(world)
  running = True


def release_at_finalize() -> None:
  """Lets queued calls finish, and stops our threads, before MPI ends.

  MPI_Finalize begins by deleting the attributes of COMM_SELF, the latest first.
  MPICH takes no locks by then, so no other thread may still be in MPI.

  Call this after `jaxmpi_start`, whose own attribute must go last.
  """
  MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_on_finalize), None)
  # At exit, mpi4py calls MPI_Finalize only once Python has gone. It does that
  # by Py_AtExit, which runs the latest function first.
  atexit.register(queued.wait_for_all_threads)
  ctypes.pythonapi.Py_AtExit(native.jaxmpi_stop_threads)
  finalize = MPI.Finalize

  @functools.wraps(finalize)
  def finalize_after_calls() -> None:
    queued.wait_for_all_threads()
    native.jaxmpi_stop_threads()
    finalize()

  MPI.Finalize = finalize_after_calls


def or_default(comm: MPI.Intracomm | None) -> MPI.Intracomm:
  """For collectives that we make through mpi4py."""
  return _private if comm is None else comm


def enrol(comm: MPI.Comm) -> Record:
  """Returns the one `Record` of `comm`. This does not communicate."""
  if record := records.get(comm.handle):
    return record
  with _lock:
    return records.get(comm.handle) or _register(comm)


def find(comm: MPI.Intracomm, outlives_call: bool) -> Communicator:
  """Returns the one `Communicator` of `comm`, for a call of ours."""
  record = enrol(comm)
  communicator = record.communicator or _give_id(record, comm.rank, comm.size)
  if communicator in _sole_user and (
    outlives_call
    or not jax_internals.is_eager()
    or _sole_user.get(communicator) != threading.get_ident()
  ):
    _sole_user.pop(communicator, None)
  return communicator


def members(communicator: Communicator) -> set[int]:
  """Its ranks in COMM_WORLD, or none if it has been freed."""
  found = (r for r in list(records.values()) if r.communicator is communicator)
  return {rank for record in found for rank in record.world_ranks}


def world_ranks(group: MPI.Group) -> list[int]:
  return group.Translate_ranks(None, _world)


def _register(comm: MPI.Comm, is_default: bool = False) -> Record:
  group = comm.Get_group()
  ranks = world_ranks(group)
  group.Free()
  lineage = lineages.of(comm)
  identity = repr((ranks, lineage and lineage.name)).encode()
  key = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
  name = f"a communicator of {comm.size} ranks"
  if is_default or comm == MPI.COMM_WORLD:
    name = "the default communicator" if is_default else "COMM_WORLD"
  address = native.jaxmpi_add_communicator(
    comm.handle,
    is_default,
    name.encode(),
    key,
    lineage is not None,
    comm.rank,
    comm.size,
    (ctypes.c_int * comm.size)(*ranks),
  )
  record = records[comm.handle] = Record(address, ranks)
  comm.Set_attr(_keyval, comm.handle)
  return record


def _give_id(record: Record, rank: int, size: int) -> Communicator:
  with _lock:
    if record.communicator is None:
      spare = _spare[rank, size]
      new = spare.pop() if spare else Communicator(next(_ids), rank, size)
      native.jaxmpi_set_id(record.address, new.id)
      _sole_user[new] = threading.get_ident()
      record.communicator = new
    return record.communicator


def _on_free(comm: MPI.Comm, keyval: int, handle: int) -> None:
  if not (record := records.pop(handle, None)):
    return
  if communicator := record.communicator:
    queued.wait_for_this_thread()
  native.jaxmpi_remove_communicator(record.address)
  if communicator and _sole_user.pop(communicator, 0) == threading.get_ident():
    _spare[communicator.rank, communicator.size].append(communicator)
  elif communicator:
    communicator.cache.clear()


def _on_finalize(comm: MPI.Comm, keyval: int, value: None) -> None:
  global running
  queued.wait_for_all_threads()
  running = False
  records.clear()
  # What is left over ends the job before Python would flush.
  with contextlib.suppress(Exception):  # It may be closed.
    sys.stdout.flush()
