"""A regular grid that is cut into a block for each rank."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

from jaxmpi._core.dispatch import run
from jaxmpi._core.packing import Grouped, PyTree, describe
from jaxmpi._core.primitive import Chain, Operation, Token
from jaxmpi._core.site import Site, call_site
from jaxmpi._domains import halo, specs, tiles
from jaxmpi._domains.dims import choose
from jaxmpi._domains.specs import Shape, Spec
from jaxmpi._ops.all_to_all import Allgather
from jaxmpi._ops.collective import collective
from jaxmpi._ops.rooted import Gather, Scatter

_MODES = "constant", "edge", "reflect", "symmetric"


class Grid(Spec):
  """A regular grid, of which each rank holds a block.

  All ranks make it with the same arguments. The blocks are as even as they can
  be, and this rank's is `whole[..., *grid.slices]`.

  Args:
    shape: the number of cells along each axis of the whole grid.
    periodic: one flag, or one for each axis.
    dims: the number of ranks along each axis. By default, and for each 0, it is
      chosen to make the halos smallest.
    comm: the ranks, which take the blocks in row-major order.
    axes: where the grid's axes lie in an array. By default they are its last.

  Attributes:
    shape: the whole grid's.
    block_shape: that of this rank's block, with no ghost cells.
    slices: where that block lies in the whole grid.
    dims: the number of ranks along each axis.
    coords: this rank's place among those.
    periodic: a flag for each axis.
  """

  def __init__(
    self,
    shape: Sequence[int],
    *,
    periodic: bool | Sequence[bool] = False,
    dims: Sequence[int] | None = None,
    comm: MPI.Intracomm | None = None,
    axes: Sequence[int] | None = None,
  ) -> None:
    site = call_site("Grid", comm, outlives_call=True)
    cells = _integers(site, "shape", shape)
    if not cells or min(cells) < 1:
      raise ValueError(site.fault("a shape of positive lengths", cells))
    ndim = len(cells)
    if not np.iterable(periodic):
      periodic = [periodic] * ndim
    flags = [int(p) if isinstance(p, np.bool_) else p for p in periodic]
    self.periodic = tuple(map(bool, _integers(site, "periodic", flags, ndim)))
    given = _integers(site, "dims", [0] * ndim if dims is None else dims, ndim)
    counts = tuple(
      tuple(n // parts + (i < n % parts) for i in range(parts))
      for n, parts in zip(cells, choose(site, cells, given), strict=True)
    )
    named = _integers(
      site, "axes", range(-ndim, 0) if axes is None else axes, ndim
    )
    super().__init__(site, comm, named, counts)

  def _key(self) -> tuple[Any, ...]:
    return super()._key(), self.periodic

  def __repr__(self) -> str:
    last = tuple(range(-len(self.shape), 0))
    axes = f", axes={self.axes}" * (self.axes != last)
    periodic = f", periodic={self.periodic}" * any(self.periodic)
    return f"Grid({self.shape}{periodic}, dims={self.dims}{axes})"

  def exchange(
    self,
    u: PyTree,
    width: int | Sequence[int] = 1,
    *,
    token: Token | None = None,
  ) -> Any:
    """Returns `u`, with its ghost cells filled from the neighbours.

    `u` is a block with `width` ghost cells on each side. `width` may be one for
    each axis. Corners are filled too. Past an open boundary, cells keep their
    values. Under `jit` it works in place, so it costs only the surface.

    Adjoint: adds each ghost to its owner, and clears it.
    """
    site = self._site("exchange")
    axes = self._halo_axes(site, width)
    return run(site, token, _exchange, u, grid=self, axes=axes)

  def pad(
    self,
    block: PyTree,
    width: int | Sequence[int] = 1,
    *,
    mode: str = "constant",
    token: Token | None = None,
  ) -> Any:
    """Returns `block` with its halo, as part of `jnp.pad` of the whole array.

    `mode` is `constant`, which gives zeros, `edge`, `reflect` or `symmetric`.
    A periodic axis wraps, whatever the mode.
    """
    site = self._site("pad")
    if mode not in _MODES:
      raise ValueError(site.fault(f"one of {_MODES} as mode", repr(mode)))
    site = site._replace(context=f"{site.context}, mode {mode}")
    axes = self._halo_axes(site, width)
    return run(site, token, _pad, block, grid=self, axes=axes, mode=mode)

  def allgather(self, block: PyTree, *, token: Token | None = None) -> Any:
    """Gives every rank the whole array."""
    site = self._site("allgather")
    return run(site, token, _gather, block, grid=self, op=Allgather())

  def gather(
    self, block: PyTree, root: int, *, token: Token | None = None
  ) -> Any:
    """Gives the root the whole array. Other ranks get their own `block`."""
    site = self._site("gather")
    op = Gather(site.root(root))
    return run(site, token, _gather, block, grid=self, op=op)

  def scatter(
    self, whole: PyTree, root: int, *, token: Token | None = None
  ) -> Any:
    """Gives each rank its block of the root's `whole`.

    Off the root, `whole` only gives the dtype and the other axes. It may have
    the shape of the block there, or that of the whole array.
    """
    site = self._site("scatter")
    op = Scatter(site.root(root))
    return run(site, token, _scatter, whole, grid=self, op=op)

  def _site(self, method: str) -> Site:
    site = call_site(f"Grid.{method}", self._comm)
    return site._replace(context=f"on {self!r}")

  def _halo_axes(self, site: Site, width: Any) -> tuple[halo.Axis, ...]:
    ndim = len(self.shape)
    if not np.iterable(width):
      width = [width] * ndim
    widths = _integers(site, "width", width, ndim)
    if min(widths) < 0:
      raise ValueError(site.fault("a width of 0 or more", min(widths)))
    for i, (width, counts) in enumerate(zip(widths, self.counts, strict=True)):
      if width > counts[-1] and (len(counts) > 1 or self.periodic[i]):
        expected = f"a halo no wider than a neighbour's block in {self!r}"
        found = f"width {width}, and a block of {counts[-1]} along axis {i}"
        advice = "Put fewer ranks along that axis."
        raise ValueError(site.fault(expected, found, advice))
    return tuple(
      halo.Axis(width, self._neighbour(i, -1), self._neighbour(i, 1))
      for i, width in enumerate(widths)
    )

  def _neighbour(self, axis: int, step: int) -> int:
    here, parts = self.coords[axis], self.dims[axis]
    if not (self.periodic[axis] or 0 <= here + step < parts):
      return halo.OPEN
    stride = math.prod(self.dims[axis + 1 :])
    return self._communicator.rank + ((here + step) % parts - here) * stride


def _integers(
  site: Site, what: str, values: Any, count: int | None = None
) -> Shape:
  if not np.iterable(values):
    raise TypeError(site.fault(f"a sequence as {what}", repr(values)))
  items = tuple(site.integer(f"element of {what}", value) for value in values)
  if count is not None and len(items) != count:
    expected = f"{what} for each of the grid's {count} axes"
    raise ValueError(site.fault(expected, items))
  return items


def _leaf_axes(
  site: Site, grid: Grid, tree: PyTree, lengths: Shape, what: str, name: str
) -> list[Shape]:
  leaves = zip(jax.tree.leaves(tree), specs.places(tree, name), strict=True)
  return [
    specs.require_lengths(site, grid, x.shape, lengths, what, where)
    for x, where in leaves
  ]


def _describe(grid: Grid, tree: Grouped, leaf_axes: Sequence[Shape]) -> str:
  wholes = [
    jax.ShapeDtypeStruct(specs.with_lengths(x.shape, axes, grid.shape), x.dtype)
    for x, axes in zip(tree.leaves, leaf_axes, strict=True)
  ]
  return describe(tree.paths, wholes)


def _exchange(
  chain: Chain, u: PyTree, grid: Grid, axes: tuple[halo.Axis, ...]
) -> PyTree:
  widths = tuple(axis.width for axis in axes)
  lengths = tuple(n + 2 * w for n, w in zip(grid.block_shape, widths))
  what = f"ghosts of width {widths} around this rank's block"
  leaf_axes = _leaf_axes(chain.site, grid, u, lengths, what, "u")
  tree = Grouped(u)
  text = _describe(grid, tree, leaf_axes)
  return tree.rebuild(halo.exchange(chain, tree, leaf_axes, axes, text))


def _pad(
  chain: Chain,
  block: PyTree,
  grid: Grid,
  axes: tuple[halo.Axis, ...],
  mode: str,
) -> PyTree:
  what = "this rank's block"
  leaf_axes = _leaf_axes(
    chain.site, grid, block, grid.block_shape, what, "block"
  )
  tree = Grouped(block)
  text = _describe(grid, tree, leaf_axes)

  def each(f: Any, arrays: Sequence[Array], widths: Any) -> list[Array]:
    results = []
    for x, its_axes in zip(arrays, leaf_axes, strict=True):
      pairs = np.zeros((x.ndim, 2), int)
      pairs[list(its_axes)] = widths
      results.append(f(x, pairs))
    return results

  def refill(x: Array, pairs: np.ndarray) -> Array:
    inner = jax.lax.slice(x, [*pairs[:, 0]], [*(x.shape - pairs[:, 1])])
    return jnp.pad(inner, pairs, mode)

  tree.arrays = each(jnp.pad, tree.arrays, [[a.width] * 2 for a in axes])
  arrays = halo.exchange(chain, tree, leaf_axes, axes, text)
  if mode != "constant":  # Only now, as a reflection may reach into the halo.
    outside = [[a.width * (peer == halo.OPEN) for peer in a[1:]] for a in axes]
    arrays = each(refill, arrays, outside)
  return tree.rebuild(arrays)


def _map(f: Any, tree: PyTree, leaf_axes: Sequence[Shape], last: Any) -> PyTree:
  leaves, structure = jax.tree.flatten(tree)
  pairs = zip(leaves, leaf_axes, strict=True)
  return jax.tree.unflatten(structure, [f(x, axes, last) for x, axes in pairs])


def _gather(chain: Chain, block: PyTree, grid: Grid, op: Operation) -> PyTree:
  what = "this rank's block"
  axes = _leaf_axes(chain.site, grid, block, grid.block_shape, what, "block")
  longest = [counts[0] for counts in grid.counts]
  even = _map(tiles.lengthened, block, axes, longest)
  stack = collective(chain, even, op, stack=True)
  if not op.row_counts(chain.comm)[1]:
    return block
  return _map(tiles.joined, stack, axes, grid.counts)


def _scatter(chain: Chain, whole: PyTree, grid: Grid, op: Scatter) -> PyTree:
  site, is_root = chain.site, chain.comm.rank == op.root
  if is_root:
    axes = _leaf_axes(site, grid, whole, grid.shape, "the whole", "whole")
    given = _map(tiles.stacked, whole, axes, grid.counts)
  else:
    try:
      axes = _leaf_axes(site, grid, whole, grid.shape, "the whole", "whole")
    except ValueError:
      what = "this rank's block, if not the whole,"
      axes = _leaf_axes(site, grid, whole, grid.block_shape, what, "whole")
    block = _map(tiles.shortened, whole, axes, grid.block_shape)
    given = _map(tiles.lengthened, block, axes, [n[0] for n in grid.counts])
  even = collective(chain, given, op, split=is_root)
  return _map(tiles.shortened, even, axes, grid.block_shape)
