"""Shows the checks what mpi4py itself does with a communicator.

A collective of mpi4py's may meet one of ours. Unless each rank counts it, the
checks would take that for a mistake. And a communicator needs a lineage.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from jaxmpi._runtime import (
  attributes,
  communicators,
  lineages,
  patching,
  queued,
)
from jaxmpi._runtime.communicators import Record
from jaxmpi._runtime.library import holding_gil, native

type Method = Callable[..., Any]

# The blocking ones: no other can meet ours.
_COLLECTIVES = """
  Allgather Allgatherv Allreduce Alltoall Alltoallv Alltoallw Barrier Bcast
  Exscan Gather Gatherv Reduce Reduce_scatter Reduce_scatter_block Scan Scatter
  Scatterv allgather allreduce alltoall barrier bcast exscan gather reduce scan
  scatter
"""
_DUPLICATORS = "Clone Dup Dup_with_info"
_CONSTRUCTORS = """
  Create Create_cart Create_dist_graph Create_dist_graph_adjacent Create_graph
  Split Split_type Sub
"""

# What `Free` has put off, and the calls that it waits for.
_unfreed: list[tuple[MPI.Comm, Record, list[Any]]] = []


def install() -> None:
  for names, wrap in (
    (_COLLECTIVES, _counted),
    (_DUPLICATORS, lambda method: _counted(_while_tracked(_enrolling, method))),
    (_CONSTRUCTORS, lambda method: _counted(_while_tracked(_naming, method))),
    ("Create_group", functools.partial(_while_tracked, _naming_group)),
    ("Free", functools.partial(_while_tracked, _deferring)),
  ):
    for cls in (MPI.Comm, MPI.Intracomm, MPI.Cartcomm):
      for name in vars(cls).keys() & names.split():
        method = vars(cls)[name]
        patching.set_attribute(cls, name, functools.wraps(method)(wrap(method)))


def _is_tracked(comm: MPI.Comm) -> bool:
  return bool(comm) and communicators.running and not comm.Is_inter()


def _while_tracked(wrap: Callable[[Method], Method], method: Method) -> Method:
  wrapped = wrap(method)

  @functools.wraps(method)
  def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
    return (wrapped if _is_tracked(comm) else method)(comm, *args, **kwargs)

  return call


def _counted(method: Method) -> Method:
  name, records = method.__name__.encode(), communicators.records
  enter = holding_gil.jaxmpi_enter_foreign
  leave = holding_gil.jaxmpi_leave_foreign

  def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
    if not (record := records.get(comm.handle)):
      if not _is_tracked(comm):
        return method(comm, *args, **kwargs)
      record = communicators.enrol(comm)
    if record.communicator:
      queued.wait_for_this_thread()  # It keeps its place in program order.
    entered = enter(record.address, name)
    try:
      return method(comm, *args, **kwargs)
    finally:
      leave(entered)

  return call


def _enrolling(method: Method) -> Method:
  """So that all ranks keep a ledger, even those that never use it."""

  def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
    if child := method(comm, *args, **kwargs):
      communicators.enrol(child)
    return child

  return call


def _name(child: MPI.Comm, parent: MPI.Comm, makers: Any = None) -> MPI.Comm:
  if lineage := lineages.of(parent):
    lineage = lineage.child(makers)  # A rank that gets none counts it too.
    if child:
      lineages.give(child, lineage)
  return child


def _naming(method: Method) -> Method:
  def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> MPI.Comm:
    return _name(method(comm, *args, **kwargs), comm)

  return _enrolling(call)


def _naming_group(method: Method) -> Method:
  def call(comm: MPI.Comm, /, group: MPI.Group, tag: int = 0) -> MPI.Comm:
    child = method(comm, group, tag)
    if child:
      _name(child, comm, (*communicators.world_ranks(group), tag))
    return child

  return _enrolling(call)


def _deferring(method: Method) -> Method:
  """Puts `Free` off while another thread has calls to run.

  They may use the communicator. But to wait for them could hang, as they may
  instead wait for what this thread does next. A receive that is held back puts
  it off too, as nothing can probe a communicator that is freed.
  """

  def free(comm: MPI.Comm) -> None:
    if record := communicators.records.get(comm.handle):
      native.jaxmpi_note_unreceived(record.address)
    attributes.delete_all(comm)
    method(comm)

  def is_busy(record: Record, calls: list[Any]) -> bool:
    return native.jaxmpi_is_in_use(record.address) or not all(
      call.is_ready() for call in calls
    )

  def call(comm: MPI.Comm) -> None:
    if comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
      return method(comm)  # It raises.
    for _ in range(len(_unfreed)):
      try:
        entry = _unfreed.pop(0)
      except IndexError:  # Another thread has taken it.
        break
      if is_busy(*entry[1:]):
        _unfreed.append(entry)
      else:
        free(entry[0])
    record = communicators.records.get(comm.handle)
    if not (record and record.communicator):
      return free(comm)
    queued.wait_for_this_thread()
    calls = queued.on_any_thread()
    if not is_busy(record, calls):
      return free(comm)
    _unfreed.append((MPI.Comm(comm), record, calls))
    null = MPI._addressof(MPI.COMM_NULL)
    ctypes.memmove(MPI._addressof(comm), null, MPI._sizeof(MPI.Comm))
    return None

  return call
