"""What we have MPI keep with a communicator."""

from typing import Any

from mpi4py import MPI

_keyvals: list[int] = []


def new_keyval(**callbacks: Any) -> int:
  _keyvals.append(keyval := MPI.Comm.Create_keyval(**callbacks))
  return keyval


def delete_all(comm: MPI.Comm) -> None:
  """Call it before `Free`.

  MPICH would otherwise delete them as its last request completes, under a lock
  of its own, where no callback may call MPI or safely wait for the GIL.
  """
  for keyval in _keyvals:
    if comm.Get_attr(keyval) is not None:
      comm.Delete_attr(keyval)
