"""Makes an error on one rank an error on all."""

import contextlib
from collections.abc import Iterator

import numpy as np
from mpi4py import MPI

_KINDS = TypeError, ValueError, OSError


@contextlib.contextmanager
def together(comm: MPI.Intracomm) -> Iterator[None]:
  """If the block raises on any rank, the others raise the first one's error."""
  error: Exception | None = None
  try:
    yield
  except Exception as caught:
    error = caught
  first = np.array(comm.size if error is None else comm.rank)
  comm.Allreduce(MPI.IN_PLACE, first, MPI.MIN)
  if first == comm.size:
    return
  plain = type(error).__module__ == "builtins" and isinstance(error, _KINDS)
  copy = error if plain else RuntimeError(f"on rank {comm.rank}: {error!r}")
  copy = comm.bcast(copy, int(first))
  raise error or copy
