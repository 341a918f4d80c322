"""Chooses how many ranks lie along each axis of a grid."""

import math
from collections.abc import Iterator

from jaxmpi._core.site import Site
from jaxmpi._domains.specs import Shape


def choose(site: Site, shape: Shape, given: Shape) -> Shape:
  """Fills in the zeros of `given`, so that there are the fewest ghost cells."""
  size, cells = site.comm.size, math.prod(shape)

  def cost(dims: Shape) -> tuple[int, Shape]:
    # At a tie the first axes are cut, as their faces are contiguous.
    faces = [parts * cells // n for parts, n in zip(dims, shape, strict=True)]
    return sum(faces), dims[::-1]

  if options := list(_options(size, shape, given)):
    return min(options, key=cost)
  expected = (
    f"dims whose product is the {size} ranks, with at most a rank for each "
    f"cell along an axis of {shape}"
  )
  raise ValueError(site.fault(expected, given if any(given) else "none"))


def _options(size: int, shape: Shape, given: Shape) -> Iterator[Shape]:
  if not shape:
    yield from [()] * (size == 1)
    return
  for parts in range(1, min(size, shape[0]) + 1):
    if size % parts == 0 and given[0] in (0, parts):
      for rest in _options(size // parts, shape[1:], given[1:]):
        yield parts, *rest
