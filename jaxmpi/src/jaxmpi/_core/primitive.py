"""The one primitive behind every operation.

It holds the token and the effects, and rules.py its zeros and batching. An
`Operation` states only its shapes and its adjoint.

An operation maps arrays of rows to arrays of rows. Where a rank gives or gets
nothing, the array has no rows, and still carries a row's shape and dtype.
A batch lies inside each row, so the handlers never see it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jaxmpi._core.extras import Extras
from jaxmpi._core.site import Contents, Site
from jaxmpi._runtime import jax_internals
from jaxmpi._runtime.communicators import Communicator

type Token = Any
type Arrays = Sequence[Array]
type RowCounts = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Operation:
  """A linear map across ranks. Its handler reads its fields by name.

  Its operands are `data_operands` arrays of rows, `index_operands` arrays of
  rows of integers, and any envelopes. Its results are `data_results` arrays of
  rows, then any envelopes. All of its data has a derivative, or none has.
  """

  in_place: ClassVar[bool] = False  # Where the result has the operand's shape.
  # Whether a program holds the same call on every rank. If it is a collective,
  # no rank can then leave it before all have entered.
  symmetric: ClassVar[bool] = False
  sends: ClassVar[bool] = True  # False if it only looks at its operand.
  index_operands: ClassVar[int] = 0
  # Whether its handler sends the flags of a backward pass, in place of marks.
  sends_flags: ClassVar[bool] = False

  def row_counts(self, comm: Communicator) -> RowCounts:
    """How many rows this rank gives, and how many it gets."""
    raise NotImplementedError

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    """Applies the adjoint, by way of other operations."""
    raise NotImplementedError

  # A linear collective needs no more. The rest is there to be overridden.

  @property
  def handler(self) -> str | None:
    """The function in native/ops/operations.h, or None for the identity."""
    return type(self).__name__

  @property
  def data_operands(self) -> int:
    return 1

  @property
  def data_results(self) -> int:
    return 1

  @property
  def collective(self) -> bool:
    return self.agreed() is not None

  def row_shapes(self, contents: Contents) -> Sequence[tuple[int, ...] | None]:
    """The shape that the user's program gives the row of each data operand."""
    return [contents.row_shape]

  def second_contents(self) -> Contents | None:
    """Those of its last array, if they are not the site's."""
    return None

  def agreed(self) -> dict[str, Any] | None:
    """The arguments that all ranks must share. None if it is not collective."""
    return dict(vars(self))

  def results(
    self, comm: Communicator, *operands: ShapedArray
  ) -> list[ShapedArray]:
    x = operands[self.data_operands - 1]
    return [ShapedArray((self.row_counts(comm)[1], *x.shape[1:]), x.dtype)]

  def jvp(
    self, primal: Chain, tangent: Chain, operands: Arrays, tangents: Arrays
  ) -> tuple[Arrays, Arrays]:
    """Returns the results, and the tangents of those that are data."""
    return primal.bind(self, *operands), tangent.bind(self, *tangents)

  def transpose(self, chain: Chain, cts: Arrays, *operands: Any) -> Arrays:
    """From the cotangents of the data results, gives the data operands'."""
    return [self.adjoint(chain, *cts)]

  def replay[T](
    self, operands: Sequence[T], results: Sequence[T]
  ) -> tuple[Operation, Sequence[T]] | None:
    """The call that gets the same results again, or None to save them."""
    return self, operands

  def batched_envelopes_are_copies(self) -> bool:
    """True of residuals, which `vmap` copies for each element on output."""
    return False


@dataclasses.dataclass
class Chain:
  """Makes calls one after another, threading a token through them."""

  site: Site
  token: Token
  origin: Array | None = None  # The number that its collectives follow.
  heir: Chain | None = None  # Gets the number of its first one, as origin.
  # In a backward pass: flags for the cotangent that the chain began with, and
  # for each that it has received since. See `Extras.marked`.
  live: Any = None
  heard: list[Array] = dataclasses.field(default_factory=list)

  @property
  def comm(self) -> Communicator:
    return self.site.comm

  def carrying(self, contents: Contents) -> Chain:
    """Says what the next calls carry."""
    self.site = self.site._replace(contents=contents)
    return self

  def bind(self, op: Operation, *operands: Any) -> Arrays:
    runs = op.handler is not None
    extras = Extras(
      follows=self.origin is not None and op.collective,
      numbered=self.heir is not None and op.collective and runs,
      marked=self.live is not None and op.sends and runs,
    )
    more = [self.origin] * extras.follows
    if extras.marked:
      more.append(self._flags(gives=operands[0].size > 0))
    self.token, *results = mpi_p.bind(
      self.token, *operands, *more, op=op, site=self.site, extras=extras
    )
    results, number, heard = extras.results(results)
    if self.heir and extras.numbered:
      self.heir.origin, self.heir = number, None
    if extras.marked and results[0].size:
      self.heard.append(heard)
    return results

  def _flags(self, gives: bool) -> Any:
    shape = self.site.contents.flags_shape
    if not gives or self.live is np.True_:
      return np.full(shape, gives)
    live = jax_internals.either([self.live, *self.heard])
    return live if live.shape == shape else jnp.broadcast_to(live.any(), shape)

  def __call__(self, op: Operation, *operands: Any) -> Array:
    return self.bind(op, *operands)[0]


class MpiEffect(core.Effect):
  """Keeps a thread's calls in program order."""

  def __repr__(self) -> str:
    return "MPI"

  def __reduce__(self) -> str:
    return "mpi_effect"


mpi_effect = MpiEffect()

mpi_p = core.Primitive("mpi")
mpi_p.multiple_results = True
jax_internals.simple_impl(mpi_p)
# The primitives that send messages themselves. Each takes a token first, and
# has a `site`.
callers = {mpi_p}


def has_derivative(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jnp.inexact)


@mpi_p.def_effectful_abstract_eval
def _abstract_eval(
  token: core.AbstractToken,
  *avals: ShapedArray,
  op: Operation,
  site: Site,
  extras: Extras,
) -> tuple[list[Any], set[core.Effect]]:
  operands, _, _ = extras.operands(avals)
  assert operands[0].shape[0] == op.row_counts(site.comm)[0], (op, operands)
  effects: set[core.Effect] = {mpi_effect}
  if has_derivative(operands[0]):
    # A peer waits for the derivative even if it is zero here, or unused.
    effects.add(jax_internals.always_active)
  results = op.results(site.comm, *operands)
  return [token, *results, *extras.result_avals(site)], effects
