"""Shows the checks what mpi4py itself does with a communicator.

A collective of mpi4py's may meet one of ours. Unless each rank counts it, the
checks would take that for a mistake. And a communicator needs a lineage.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from jaxmpi._runtime import attributes, communicators, lineages, patching, queued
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
    (_DUPLICATORS, lambda method: _counted(_enrolling(method))),
    (_CONSTRUCTORS, lambda method: _counted(_enrolling(_naming(method)))),
    ("Create_group", lambda method: _enrolling(_naming_group(method))),
    ("Free", _deferring),
  ):
    for cls in (MPI.Comm, MPI.Intracomm, MPI.Cartcomm):
      for name in vars(cls).keys() & names.split():
        patching.set_attribute(cls, name, _while_tracked(vars(cls)[name], wrap))


def _while_tracked(method: Method, wrap: Callable[[Method], Method]) -> Method:
  wrapped = wrap(method)

  @functools.wraps(method)
  def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
    tracked = comm and communicators.running and not comm.Is_inter()
    return (wrapped if tracked else method)(comm, *args, **kwargs)

  return call


def _counted(method: Method) -> Method:
  name = method.__name__.encode()

  def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
    record = communicators.enrol(comm)
    if record.communicator:
      queued.wait_for_this_thread()  # It keeps its place in program order.
    entered = holding_gil.jaxmpi_enter_foreign(record.address, name)
    try:
      return method(comm, *args, **kwargs)
    finally:
      holding_gil.jaxmpi_leave_foreign(entered)

  return call


def _enrolling(method: Method) -> Method:
  """So that all ranks keep a ledger, even those that never use it."""

  @functools.wraps(method)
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
  @functools.wraps(method)
  def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> MPI.Comm:
    return _name(method(comm, *args, **kwargs), comm)

  return call


def _naming_group(method: Method) -> Method:
  def call(comm: MPI.Comm, /, group: MPI.Group, tag: int = 0) -> MPI.Comm:
    child = method(comm, group, tag)
    if child:
      _name(child, comm, (*communicators.world_ranks(group), tag))
    return child

  return call


def _deferring(method: Method) -> Method:
  """Puts `Free` off while another thread has calls to run.

  They may use the communicator. But to wait for them could hang, as they may
  instead wait for what this thread does next.
  """

  def free(comm: MPI.Comm) -> None:
    if record := communicators.known(comm):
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
    record = communicators.known(comm)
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
