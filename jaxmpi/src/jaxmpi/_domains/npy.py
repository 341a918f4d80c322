"""One array in NumPy's .npy format, of which each rank moves its own block."""

import contextlib
import math
import os
import pathlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.lib import format as npy_format

from jaxmpi._domains.specs import Shape
from jaxmpi._domains.together import together


class Header(NamedTuple):
  shape: Shape
  dtype: np.dtype
  offset: int  # Of the data in the file.

  @property
  def end(self) -> int:
    return self.offset + math.prod(self.shape) * self.dtype.itemsize


def stored_dtype(dtype: np.dtype) -> np.dtype:
  """The format knows nothing of a dtype such as bfloat16 but its size."""
  return dtype if dtype.isbuiltin != 2 else np.dtype(f"V{dtype.itemsize}")


def create(path: pathlib.Path, shape: Shape, dtype: np.dtype) -> Header:
  """Takes the room for the data now, so that a full disk is an OSError."""
  dtype = stored_dtype(dtype)
  descr = npy_format.dtype_to_descr(dtype)
  with path.open("xb") as file:
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, fields)
    header = Header(shape, dtype, file.tell())
    file.flush()
    os.posix_fallocate(file.fileno(), 0, header.end)
    os.fsync(file.fileno())
  return header


def read_header(path: pathlib.Path) -> Header:
  """Raises a ValueError that says what is wrong with a damaged file."""
  size = path.stat().st_size
  with path.open("rb") as file:
    try:
      npy_format.read_magic(file)
      shape, is_fortran, dtype = npy_format.read_array_header_1_0(file)
    except Exception:  # NumPy lets the errors of Python's parser through.
      raise ValueError("its header is damaged or cut short") from None
    header = Header(shape, dtype, file.tell())
  if is_fortran or dtype.hasobject:
    raise ValueError("it holds objects, or is in Fortran order")
  if size < header.end:
    raise ValueError(f"it is cut short, at {size} of {header.end} bytes")
  return header


def _bytes(array: np.ndarray) -> np.ndarray:
  return array.reshape(-1).view(np.uint8)


def write_whole(path: pathlib.Path, header: Header, array: np.ndarray) -> None:
  with path.open("r+b") as file:
    file.seek(header.offset)
    file.write(_bytes(array).data)
    file.flush()
    os.fsync(file.fileno())


def read_whole(path: pathlib.Path) -> np.ndarray:
  return np.load(path, allow_pickle=False)


def move_block(
  comm: MPI.Intracomm,
  path: pathlib.Path,
  header: Header,
  starts: Shape,
  block: np.ndarray,
  *,
  write: bool,
) -> None:
  """Writes `block` at `starts`, or fills it from there. It is collective."""
  with contextlib.ExitStack() as stack:

    def kept(datatype: MPI.Datatype) -> MPI.Datatype:
      stack.callback(datatype.Free)
      return datatype.Commit()

    with together(comm):
      os.stat(path)  # The folder may be one that only some hosts can see.
      item = in_file = in_memory = kept(
        MPI.BYTE.Create_contiguous(block.itemsize)
      )
      if block.size:
        shape, origin = block.shape, [0] * block.ndim
        in_file = kept(item.Create_subarray(header.shape, shape, starts))
        in_memory = kept(item.Create_subarray(shape, shape, origin))
    with _step(comm, path):
      mode = MPI.MODE_WRONLY if write else MPI.MODE_RDONLY
      file = MPI.File.Open(comm, _name_for_mpi(path), mode)
    stack.callback(file.Close)
    with _step(comm, path):
      file.Set_view(header.offset, item, in_file)
    with _step(comm, path):
      status, message = (
        MPI.Status(),
        [_bytes(block), int(block.size > 0), in_memory],
      )
      (file.Write_all if write else file.Read_all)(message, status)
      if block.size and status.Get_elements(MPI.BYTE) < block.nbytes:
        raise OSError(f"MPI-IO moved only part of a block of {path}")
    if write:
      with _step(comm, path):
        file.Sync()


@contextlib.contextmanager
def _step(comm: MPI.Intracomm, path: pathlib.Path) -> Iterator[None]:
  with together(comm):
    try:
      yield
    except MPI.Exception as error:
      raise OSError(f"MPI-IO failed on {path}: {error}") from None


def _name_for_mpi(path: pathlib.Path) -> str:
  """MPICH takes what comes before a colon for the kind of file system."""
  prefixed = ":" in str(path) and MPI.get_vendor()[0] != "Open MPI"
  return "ufs:" * prefixed + str(path)
