"""A whole array, as one rank has it while a program is partitioned."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.extend import core

from jaxmpi._domains.specs import Shape
from jaxmpi._partition.layouts import LOCAL, SHARED, Layout


def shape_of(aval: Any) -> Shape:
  return tuple(getattr(aval, "shape", ()))  # A token has none.


class State(NamedTuple):
  """What is known of a value that enters or leaves a loop or a branch."""

  layout: Layout | None  # None if any would do.
  exact: bool = True

  def join(self, other: "State") -> "State":
    a, b = self.layout, other.layout
    if a is None or b is None:
      layout = a or b
    else:
      layout = LOCAL if LOCAL in (a, b) else a.extended(b.cuts)
    return State(layout, self.exact and other.exact)


@dataclasses.dataclass(eq=False)
class Value:
  """Has this rank's `block` under `layout`, or else can `make` any block.

  A large broadcast, iota or random array is not made until it is needed, and
  then only the block that is needed. The same goes for what follows from those.
  """

  aval: Any  # Of the whole.
  block: Any = None
  layout: Layout | None = SHARED
  make: Callable[[Layout], "Value"] | None = None  # It may cut less than asked.
  depth: int = 0  # How many calls of `make` that takes, one within another.
  # Whether all ranks are sure to have the same bits. Each compiles another
  # program, so arithmetic on shared floats may round differently.
  exact: bool | None = None
  constant: Callable[[], np.ndarray] | None = None  # If it is a small one.
  on_host: Callable[..., Any] | None = None  # See rules/callbacks.py.
  host_operands: tuple["Value", ...] = ()
  home: Any = None  # The trace in which it is made.
  copies: dict[Any, Array] = dataclasses.field(default_factory=dict)

  @classmethod
  def unmade(
    cls, aval: Any, make: Callable[[Layout], "Value"], *operands: "Value"
  ) -> "Value":
    depth = 1 + max((v.depth for v in operands), default=0)
    with core.take_current_trace() as home:
      return cls(aval, layout=None, make=make, depth=depth, home=home)

  @property
  def shape(self) -> Shape:
    return shape_of(self.aval)

  @property
  def size(self) -> int:
    return math.prod(self.shape)

  @property
  def cut(self) -> Layout:
    """Its layout, where it has cuts."""
    return self.layout if self.layout and self.layout.cuts else SHARED

  @property
  def is_cut(self) -> bool:
    return bool(self.cut.cuts)

  @property
  def state(self) -> State:
    return State(self.layout, self.is_cut or bool(self.exact))
