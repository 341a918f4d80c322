"""Saves arrays that are spread over ranks, and restores them on any number."""

import contextlib
import itertools
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

from jaxmpi._core.packing import PyTree
from jaxmpi._core.site import Site, call_site
from jaxmpi._domains import npy, store
from jaxmpi._domains import specs as spec_trees
from jaxmpi._domains.stored_leaves import Leaf
from jaxmpi._domains.together import together
from jaxmpi._runtime import communicators

type Path = str | os.PathLike[str]


def save(
  path: Path, tree: PyTree, specs: PyTree, *, comm: MPI.Intracomm | None = None
) -> None:
  """Saves `tree` in the folder `path`, as a .npy file for each whole array.

  It is collective, and each rank writes only its own blocks. A save that fails
  or is cut off leaves the last one in that folder whole.

  Args:
    path: a folder that all ranks can reach. It is made if need be.
    tree: arrays, numbers and strings. Functions in it are passed over.
    specs: a prefix of `tree`, with a `Grid` or a `Blocks` for a leaf that is a
      block, and `None` for one that all ranks share.
    comm: the ranks that call it. By default, those of the specs.
  """
  job = _Job("save", path, tree, specs, comm)
  for leaf in job.leaves:
    if leaf.spec is None:
      job.require_shared(leaf)
  with job.explaining("Any earlier save there is whole"):
    subfolder = job.on_first_rank(store.begin, job.folder)
    try:
      entries = [job.write(subfolder, *each) for each in enumerate(job.leaves)]
      job.on_first_rank(store.commit, subfolder, entries)
    except Exception:
      job.on_first_rank(store.abandon, subfolder)
      raise


def restore(
  path: Path, like: PyTree, specs: PyTree, *, comm: MPI.Intracomm | None = None
) -> Any:
  """Returns this rank's part of what `save` left in the folder `path`.

  It is collective, on any number of ranks, and runs no code from the files.

  Args:
    path: the folder that was given to `save`.
    like: the tree, with this rank's shapes and dtypes. A leaf may be a
      `jax.ShapeDtypeStruct`. Its functions are passed on.
    specs: as for `save`. They need not be those with which it was saved.
    comm: the ranks that call it. By default, those of the specs.
  """
  job = _Job("restore", path, like, specs, comm)
  with job.explaining("Is that the folder of a finished jaxmpi.save?"):
    found = job.on_first_rank(job.find_files)
    values = iter([job.read(leaf, *f) for leaf, f in zip(job.leaves, found)])
  return jax.tree.map(lambda x: x if callable(x) else next(values), like)


class _Job:
  """One call of `save` or `restore`. Its methods raise on all ranks or none."""

  def __init__(
    self,
    name: str,
    path: Path,
    tree: PyTree,
    specs: PyTree,
    comm: MPI.Intracomm | None,
  ) -> None:
    site = call_site(name, comm)
    given = spec_trees.given(site, specs, "specs")
    comm = spec_trees.common_comm(site, given, comm)
    self.site: Site = call_site(name, comm)
    self.comm = communicators.or_default(comm)
    with together(self.comm):
      folder = pathlib.Path(path)
      self.leaves = [
        Leaf(self.site, place, x, spec)
        for place, x, spec in zip(
          spec_trees.places(tree, ""),
          jax.tree.leaves(tree),
          spec_trees.for_leaves(self.site, specs, tree, "specs"),
          strict=True,
        )
        if not callable(x)
      ]
    mine = [f"the folder {str(folder)!r}", *map(str, self.leaves)]
    first, self.folder = self.comm.bcast((mine, folder.absolute()))
    with together(self.comm):
      for a, b in itertools.zip_longest(
        first, mine, fillvalue="no more leaves"
      ):
        if a != b:
          raise ValueError(self.site.fault(f"{a}, as on rank 0", b))

  def on_first_rank(self, f: Any, *args: Any) -> Any:
    with together(self.comm):
      result = f(*args) if self.comm.rank == 0 else None
    return self.comm.bcast(result)

  @contextlib.contextmanager
  def explaining(self, advice: str) -> Iterator[None]:
    try:
      yield
    except OSError as error:
      text = (
        f"jaxmpi.{self.site.name} of {self.folder} failed: "
        f"{error.strerror or error}. {advice}"
      )
      if error.errno is None:
        raise OSError(text) from None
      raise OSError(error.errno, text, error.filename) from None

  def require_shared(self, leaf: Leaf) -> None:
    """Only rank 0's is saved, so any other value would be lost."""
    with together(self.comm):
      mine = leaf.data()
    first = self.comm.bcast(mine)
    with together(self.comm):
      if not _agree(first, mine):
        expected = f"tree{leaf.path} to be shared, as its spec is None"
        found = "that it differs from rank 0's"
        advice = "If it is a block, give it a Grid or a Blocks."
        raise ValueError(self.site.fault(expected, found, advice))

  def write(
    self, subfolder: pathlib.Path, index: int, leaf: Leaf
  ) -> store.Entry:
    path = subfolder / store.file_name(index, leaf.path)
    with together(self.comm):
      data = leaf.data()
    header = self.on_first_rank(npy.create, path, leaf.whole, leaf.dtype)
    if leaf.spec is None:
      self.on_first_rank(npy.write_whole, path, header, data)
    else:
      npy.move_block(self.comm, path, header, leaf.starts, data, write=True)
    return store.Entry(leaf.path, leaf.dtype_name, path.name)

  def find_files(self) -> list[tuple[pathlib.Path, npy.Header]]:
    """For one rank to call. It checks them all before any is read."""
    subfolder, entries = self._whole(store.read, self.folder)
    saved = {entry.path: entry for entry in entries}
    wanted = [leaf.path for leaf in self.leaves]
    if sorted(wanted) != sorted(entry.path for entry in entries):
      expected = f"the leaves of like, {wanted}, in {self.folder}"
      raise ValueError(self.site.fault(expected, list(saved)))
    found = []
    for leaf in self.leaves:
      entry = saved[leaf.path]
      path = subfolder / entry.file
      header = self._whole(npy.read_header, path)
      exact = header.dtype == npy.stored_dtype(leaf.dtype)
      if not (
        header.shape == leaf.whole
        and leaf.accepts(entry.dtype, header.dtype)
        and (exact or not leaf.whole)
      ):
        expected = f"{leaf.dtype_name}{list(leaf.whole)} for like{leaf.path}"
        there = f"{entry.dtype}{list(header.shape)} in {path}"
        raise ValueError(self.site.fault(expected, there))
      found.append((path, header))
    return found

  def _whole(self, read: Any, path: pathlib.Path) -> Any:
    try:
      return read(path)
    except ValueError as error:
      expected = f"{path} to be as save left it"
      raise ValueError(self.site.fault(expected, f"that {error}")) from None

  def read(self, leaf: Leaf, path: pathlib.Path, header: npy.Header) -> Any:
    if leaf.spec is None:
      data = self.on_first_rank(npy.read_whole, path)
    else:
      data = np.empty(leaf.block, header.dtype)
      npy.move_block(self.comm, path, header, leaf.starts, data, write=False)
    return leaf.restored(data)


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
  """Floats may differ by rounding, in the last half of their digits."""
  if not jnp.issubdtype(a.dtype, jnp.inexact):
    return np.array_equal(a, b)
  tolerance = float(jnp.finfo(a.dtype).eps) ** 0.5
  a, b = (x.astype(np.promote_types(x.dtype, float)) for x in (a, b))
  scale = np.abs(a[np.isfinite(a)]).max(initial=0)
  return np.allclose(a, b, 0, tolerance * scale, equal_nan=True)
