"""The `MPI.Status` objects that receives fill, by id."""

import itertools
import weakref

from mpi4py import MPI

from jaxmpi._runtime.library import native

_ids: dict[int, int] = {}  # By address.
_next_id = itertools.count(1)


def id_of(status: MPI.Status) -> int:
  """A number for `status` that, unlike its address, can outlive it."""
  address = MPI._addressof(status)
  if address not in _ids:
    _ids[address] = next(_next_id)
    native.jaxmpi_set_status(_ids[address], address)
    weakref.finalize(status, _forget, address)
  return _ids[address]


def _forget(address: int) -> None:
  native.jaxmpi_set_status(_ids.pop(address), None)
