"""The messages that take an array from one layout to another."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmpi._core.primitive import Chain
from jaxmpi._core.site import Site
from jaxmpi._domains.specs import Shape
from jaxmpi._ops import boxes
from jaxmpi._ops.allreduce import Allreduce
from jaxmpi._ops.collective import collective
from jaxmpi._ops.neighbours import Neighbours
from jaxmpi._ops.reduction import reduction
from jaxmpi._ops.rooted import Bcast
from jaxmpi._ops.uneven import Allgatherv, move_rows
from jaxmpi._partition import runs
from jaxmpi._partition.layouts import Cut, Layout, Ranks
from jaxmpi._partition.runs import Runs, Spans
from jaxmpi._runtime.wire import Reducer

type Box = Sequence[Spans]

_MOST_SLICES = 8  # Beyond that, one gather compiles faster.


def indices(spans: Spans) -> Array:
  """Those in `spans`. The program holds the spans, and computes the rest."""
  lengths, count = spans[:, 1] - spans[:, 0], runs.total(spans)
  shifts = spans[:, 1] - np.cumsum(lengths)
  if len(spans) < 2:
    return jnp.arange(count) + int(shifts.sum())
  return jnp.arange(count) + jnp.repeat(
    shifts, lengths, total_repeat_length=count
  )


def take(x: Array, spans: Spans, axis: int) -> Array:
  spans = runs.merged(spans)
  if len(spans) > _MOST_SLICES:
    return jnp.take(x, indices(spans), axis, mode="clip")
  if spans.tolist() == [[0, x.shape[axis]]]:
    return x
  parts = [
    lax.slice_in_dim(x, a, b, axis=axis) for a, b in spans.tolist() or [(0, 0)]
  ]
  return lax.concatenate(parts, axis)


def _part(x: Array, held: Box, wanted: Box) -> Array:
  for axis, (have, want) in enumerate(zip(held, wanted, strict=True)):
    x = take(x, runs.count_before(have, want), axis)
  return x


def _chain(site: Site, *about: Any) -> Chain:
  """Ranks compare `about`, from which the counts of the messages follow."""
  digest = hashlib.blake2b(repr(about).encode(), digest_size=6).hexdigest()
  context = f"for blocks that its program and specs lay out as {digest}"
  return Chain(site._replace(context=context), lax.create_token())


def move(
  site: Site, x: Array, shape: Shape, have: Layout, want: Layout
) -> Array:
  """From this rank's block under `have`, gives that under `want`."""
  rank, size = site.comm.rank, site.comm.size
  held, wanted = have.box(shape, rank), want.box(shape, rank)
  if set(have.cuts) <= set(want.cuts):
    return _part(x, held, wanted)
  chain = _chain(site, shape, have, want)
  if not want.cuts and have.cuts[0].ranks.parts == size:
    return _allgather(chain, x, have.cuts[0])

  # Of the copies of an entry, a rank gets the one in its own replica.
  peers = np.arange(size)
  peers = peers[have.replica(peers) == have.replica(rank)]
  outgoing = _overlaps(held, want, shape, peers)
  incoming = _overlaps(wanted, have, shape, peers)
  axes = {cut.ranks: cut.axis for cut in have.cuts}
  transposes = any(axes.get(c.ranks, c.axis) != c.axis for c in want.cuts)
  if transposes or max(len(outgoing), len(incoming)) > _MOST_SLICES:
    plans = _plan(held, outgoing), _plan(wanted, incoming)
    flat = move_rows(chain, x.ravel(), boxes.AlltoallBoxes(*plans), x.size)
    return flat.reshape(_shape(wanted))

  # Only the edges travel. XLA may fuse the rest into what uses the result.
  pieces = (
    {rank: _part(x, held, outgoing.pop(rank))} if rank in outgoing else {}
  )
  shapes = {r: _shape(box) for r, box in incoming.items() if r != rank}
  sent, received = np.zeros((2, size), int)
  sent[list(outgoing)] = [math.prod(_shape(box)) for box in outgoing.values()]
  received[list(shapes)] = [*map(math.prod, shapes.values())]

  op = Neighbours.from_counts(sent, received)
  parts = [_part(x, held, box).ravel() for box in outgoing.values()]
  nothing = jnp.zeros(0, x.dtype)
  flat = move_rows(
    chain, lax.concatenate(parts or [nothing], 0), op, int(sent.sum())
  )
  stops = itertools.accumulate(map(math.prod, shapes.values()))
  for (peer, its), stop in zip(shapes.items(), stops, strict=True):
    pieces[peer] = flat[stop - math.prod(its) : stop].reshape(its)
  if not pieces:
    return jnp.zeros(_shape(wanted), x.dtype)
  return _assembled([(incoming[r], pieces[r]) for r in sorted(pieces)])


def _plan(block: Box, parts: dict[int, Box]) -> tuple[int, ...]:
  inside = {
    peer: [runs.merged(runs.count_before(*pair)) for pair in zip(block, box)]
    for peer, box in parts.items()
  }
  return boxes.plan(_shape(block), inside)


def _shape(box: Box) -> Shape:
  return tuple(map(runs.total, box))


def _overlaps(
  box: Box, layout: Layout, shape: Shape, peers: np.ndarray
) -> dict[int, Box]:
  """What `box` has in common with the block of each of `peers`, if anything."""
  for cut in layout.cuts:
    owners = cut.runs.owners_within(box[cut.axis])
    peers = peers[np.isin(cut.ranks.place(peers), owners)]
  common = {
    peer: [*map(runs.intersection, box, layout.box(shape, peer))]
    for peer in peers.tolist()
  }
  return {peer: its for peer, its in common.items() if all(_shape(its))}


def _assembled(pieces: Sequence[tuple[Box, Array]], axis: int = 0) -> Array:
  """Joins pieces whose boxes tile a block."""
  if len(pieces) == 1:
    return pieces[0][1]
  groups: dict[int, list[tuple[Box, Array]]] = {}
  for piece in pieces:
    groups.setdefault(int(piece[0][axis][0, 0]), []).append(piece)
  ordered = [groups[first] for first in sorted(groups)]
  x = lax.concatenate([_assembled(group, axis + 1) for group in ordered], axis)
  return _in_order(x, np.vstack([group[0][0][axis] for group in ordered]), axis)


def _in_order(x: Array, spans: Spans, axis: int) -> Array:
  """Sorts `x` along an axis, where it has the entries of `spans` in turn."""
  lengths = spans[:, 1] - spans[:, 0]
  stops = np.cumsum(lengths)
  places = np.stack([stops - lengths, stops], 1)
  return take(x, places[np.argsort(spans[:, 0])], axis)


def _allgather(chain: Chain, x: Array, cut: Cut) -> Array:
  owners, lengths, stops = cut.runs.owners, cut.runs.lengths, cut.runs.stops
  counts = np.bincount(owners, lengths, cut.ranks.parts).astype(int)
  rows = jnp.moveaxis(x, cut.axis, 0)
  rows = move_rows(chain, rows, Allgatherv(tuple(counts.tolist())), len(rows))
  spans = np.stack([stops - lengths, stops], 1)[np.argsort(owners, stable=True)]
  return jnp.moveaxis(_in_order(rows, spans, 0), 0, cut.axis)


def allreduce(
  site: Site, xs: Sequence[Array], reducer: Reducer, over: Sequence[Ranks]
) -> Sequence[Array] | None:
  """Reduces along the axes `over`. None if one `allreduce` cannot do that."""
  along = Layout.of(Cut(ranks, 0, Runs([], [])) for ranks in over)
  if math.prod(ranks.parts for ranks in over) < site.comm.size:
    if reducer in (Reducer.PROD, Reducer.BXOR, Reducer.LXOR):
      return None
    if reducer == Reducer.SUM and along.replica(site.comm.rank):
      xs = [*map(jnp.zeros_like, xs)]  # The first replica speaks for all.
  chain = Chain(site, lax.create_token())
  results: list[Array] = reduction(chain, list(xs), Allreduce(reducer))
  return results


def stack_and_reduce(
  site: Site,
  xs: Sequence[Array],
  shape: Shape,
  layout: Layout,
  over: Sequence[Ranks],
  reduce: Callable[[Sequence[Array]], Sequence[Array]],
) -> Sequence[Array]:
  """The same for any layout. `reduce` removes axis 0 of some stacks."""
  want = layout.with_axis(0)

  def along(xs: Sequence[Array], ranks: Ranks) -> Sequence[Array]:
    each = Cut(ranks, 0, Runs.even(ranks.parts, ranks.parts))
    have, stack = want.extended([each]), (ranks.parts, *shape)
    return reduce([move(site, x[None], stack, have, want) for x in xs])

  return functools.reduce(along, over, xs)


def from_first_rank(site: Site, xs: Sequence[Array]) -> Sequence[Array]:
  results: list[Array] = collective(
    Chain(site, lax.create_token()), list(xs), Bcast(0)
  )
  return results
