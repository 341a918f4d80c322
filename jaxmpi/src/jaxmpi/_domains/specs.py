"""Says which block of a whole array each rank holds."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from mpi4py import MPI

from jaxmpi._core.packing import PyTree
from jaxmpi._core.site import Site, call_site
from jaxmpi._ops.uneven import Counts, static_counts
from jaxmpi._runtime import communicators

type Shape = tuple[int, ...]


class Spec:
  """Some axes of an array, each cut into consecutive parts.

  The ranks take the blocks in row-major order.

  Attributes:
    axes: the array's axes that it describes. Negative ones count from the end.
    counts: for each of those, the length of each part.
    shape: their lengths in the whole array.
    dims: how many parts each has.
    coords: which part of each this rank holds.
    block_shape: their lengths in this rank's block.
    slices: where that block lies along each.
  """

  def __init__(
    self,
    site: Site,
    comm: MPI.Intracomm | None,
    axes: Shape,
    counts: tuple[Counts, ...],
  ) -> None:
    self._comm, self._communicator = comm, site.comm
    self.axes, self.counts = axes, counts
    self.shape = tuple(map(sum, counts))
    self.dims = tuple(map(len, counts))
    self.coords = tuple(map(int, np.unravel_index(site.comm.rank, self.dims)))
    parts = list(zip(counts, self.coords, strict=True))
    self.block_shape = tuple(lengths[i] for lengths, i in parts)
    self.slices = tuple(
      slice(sum(lengths[:i]), sum(lengths[: i + 1])) for lengths, i in parts
    )

  @property
  def comm(self) -> MPI.Intracomm:
    """The communicator that was given, or else `COMM_WORLD`."""
    return communicators.whole_world if self._comm is None else self._comm

  def _key(self) -> tuple[Any, ...]:
    return type(self), self._communicator, self.axes, self.counts

  def __eq__(self, other: object) -> bool:
    return isinstance(other, Spec) and self._key() == other._key()

  def __hash__(self) -> int:
    return hash(self._key())


class Blocks(Spec):
  """Cuts one axis of an array. Rank `r` holds `counts[r]` entries of it.

  Args:
    counts: static integers, one for each rank. Zero is allowed.
    axis: the axis that is cut.
    comm: the ranks that hold the blocks.
  """

  def __init__(
    self,
    counts: Iterable[int],
    axis: int = 0,
    comm: MPI.Intracomm | None = None,
  ) -> None:
    site = call_site("Blocks", comm, outlives_call=True)
    lengths = static_counts(site, "counts", counts)
    super().__init__(site, comm, (site.integer("axis", axis),), (lengths,))

  def __repr__(self) -> str:
    return f"Blocks({list(self.counts[0])}, axis={self.axes[0]})"


def site_of(name: str, spec: Spec) -> Site:
  return call_site(name, spec._comm, outlives_call=True)


def axes_in(site: Site, spec: Spec, shape: Shape, where: str) -> Shape:
  """The axes of `spec` in an array, counted from its first."""
  ndim = len(shape)
  axes = tuple(axis % ndim for axis in spec.axes if -ndim <= axis < ndim)
  if len(set(axes)) < len(spec.axes):
    expected = f"an array with the axes {spec.axes} of {spec!r}"
    raise ValueError(site.fault(expected, f"shape {shape} at {where}"))
  return axes


def with_lengths(shape: Shape, axes: Shape, lengths: Iterable[int]) -> Shape:
  changed = dict(zip(axes, lengths, strict=True))
  return tuple(changed.get(axis, n) for axis, n in enumerate(shape))


def require_lengths(
  site: Site, spec: Spec, shape: Shape, lengths: Shape, what: str, where: str
) -> Shape:
  """Checks an array along the axes of `spec`, and returns those."""
  axes = axes_in(site, spec, shape, where)
  if (wanted := with_lengths(shape, axes, lengths)) != shape:
    expected = f"shape {wanted}, for {what} of {spec!r}"
    raise ValueError(site.fault(expected, f"shape {shape} at {where}"))
  return axes


def whole_shape(site: Site, spec: Spec, block: Shape, where: str) -> Shape:
  what = "this rank's block"
  axes = require_lengths(site, spec, block, spec.block_shape, what, where)
  return with_lengths(block, axes, spec.shape)


def places(tree: PyTree, name: str) -> list[str]:
  """Where each leaf lies in the argument `name`."""
  paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
  return [name + jax.tree_util.keystr(path) for path in paths]


def _is_none(node: Any) -> bool:
  return node is None


def given(site: Site, prefix: PyTree, name: str) -> list[Spec | None]:
  """The specs in the argument `name`."""
  specs = jax.tree.leaves(prefix, _is_none)
  for spec in specs:
    if not (spec is None or isinstance(spec, Spec)):
      expected = f"a Blocks, a Grid or None at each leaf of {name}"
      raise TypeError(site.fault(expected, repr(spec)))
  return specs


def for_leaves(
  site: Site, prefix: PyTree, tree: PyTree, name: str
) -> list[Spec | None]:
  """The spec of each leaf of `tree`, from the argument `name`."""
  specs = given(site, prefix, name)
  outer: Any = jax.tree.structure(prefix, _is_none)
  try:
    subtrees = outer.flatten_up_to(tree)
  except ValueError:
    expected = f"{name} to be a prefix of {jax.tree.structure(tree)}"
    raise ValueError(site.fault(expected, outer)) from None
  return [
    spec
    for spec, subtree in zip(specs, subtrees, strict=True)
    for _ in jax.tree.leaves(subtree)
  ]


def common_comm(
  site: Site, specs: Sequence[Spec | None], comm: MPI.Intracomm | None = None
) -> MPI.Intracomm | None:
  """A communicator for all of `specs`, which must have the same ranks."""
  cut = [spec for spec in specs if spec is not None]
  for spec in cut:
    site_of(site.name, spec)  # It may have been freed.
    first = cut[0].comm if comm is None else comm
    if first.Compare(spec.comm) not in (MPI.IDENT, MPI.CONGRUENT):
      expected = "communicators with the same ranks in the same order"
      found = (
        f"one of {first.size} ranks, and another of {math.prod(spec.dims)}"
      )
      raise ValueError(site.fault(expected, found))
  return cut[0]._comm if cut and comm is None else comm
