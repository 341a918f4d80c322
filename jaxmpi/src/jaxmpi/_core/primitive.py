"""The one primitive behind every operation.

It holds the token, the effects, zeros and batching. An `Operation` states only
its shapes and its adjoint.

An operation maps arrays of rows to arrays of rows. Where a rank gives or gets
nothing, the array has no rows, and still carries a row's shape and dtype.
A batch lies inside each row, so the handlers never see it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching

from jaxmpi._core.site import Site
from jaxmpi._runtime import jax_internals
from jaxmpi._runtime.communicators import Communicator
from jaxmpi._runtime.wire import Role

type Token = Any
type Arrays = Sequence[Array]
type RowCounts = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Operation:
  """A linear map across ranks. Its handler reads its fields by name.

  Its operands are `data_operands` arrays of rows, then any envelopes. Its
  results are `data_results` arrays of rows, then any envelopes. Either all of
  its arrays have a derivative, or none has.
  """

  in_place: ClassVar[bool] = False  # Where the result has the operand's shape.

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
  def needs_progress(self) -> bool:
    """Whether a peer may wait for this rank while it is in no call of ours."""
    return False

  def agreed(self) -> dict[str, Any] | None:
    """The arguments that all ranks must share. None if it is not collective."""
    return dataclasses.asdict(self)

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

  @property
  def comm(self) -> Communicator:
    return self.site.comm

  def bind(self, op: Operation, *operands: Any) -> Arrays:
    self.token, *results = mpi_p.bind(
      self.token, *operands, op=op, site=self.site
    )
    return results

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


def has_derivative(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jnp.inexact)


@mpi_p.def_effectful_abstract_eval
def _abstract_eval(
  token: core.AbstractToken, *operands: ShapedArray, op: Operation, site: Site
) -> tuple[list[Any], set[core.Effect]]:
  assert operands[0].shape[0] == op.row_counts(site.comm)[0], (op, operands)
  effects: set[core.Effect] = {mpi_effect}
  if has_derivative(operands[0]):
    # A peer waits for the derivative even if it is zero here, or unused.
    effects.add(jax_internals.always_active)
  return [token, *op.results(site.comm, *operands)], effects


def _zero(x: Array) -> ad.Zero:
  return ad.Zero(jax.typeof(x).to_tangent_aval())


def _jvp(
  primals: Sequence[Any], tangents: Sequence[Any], *, op: Operation, site: Site
) -> tuple[list[Any], list[Any]]:
  token, *operands = primals
  site = site.noting(differentiated=has_derivative(operands[0]))
  primal = Chain(site, token)
  tangent = Chain(site._replace(role=site.role or Role.TANGENT), tangents[0])
  dys: Sequence[Array | ad.Zero] = []
  if has_derivative(operands[0]):
    data = [ad.instantiate_zeros(t) for t in tangents[1 : 1 + op.data_operands]]
    results, dys = op.jvp(primal, tangent, operands, data)
  else:
    results = primal.bind(op, *operands)
  dys = [*dys, *map(_zero, results[len(dys) :])]
  return [primal.token, *results], [tangent.token, *dys]


def _transpose(
  cts: Sequence[Any], token: Any, *operands: Any, op: Operation, site: Site
) -> list[Any]:
  chain = Chain(site._replace(role=Role.BACKWARD), ad.instantiate_zeros(cts[0]))
  given = [ad.instantiate_zeros(ct) for ct in cts[1 : 1 + op.data_results]]
  data: Arrays = []
  if has_derivative(given[0]):
    data = op.transpose(chain, given, *operands)
  return [chain.token, *data, *[None] * (len(operands) - len(data))]


def _batch(
  axis: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any
) -> tuple[Sequence[Any], list[int | None]]:
  # A peer cannot know which of our operands are batched, so all of them are.
  op, site = params["op"], params["site"]
  token, *operands = args
  for i, (x, dim) in enumerate(zip(operands, dims[1:], strict=True)):
    if i < op.data_operands:
      x = batching.bdim_at_front(x, dim, axis.size)
      operands[i] = jnp.swapaxes(x, 0, 1)
    elif dim is not None and op.batched_envelopes_are_copies():
      operands[i] = jnp.take(x, 0, dim)
    elif dim is not None:
      expected = "one peer and one tag for the whole batch"
      advice = "Use jax.lax.map to send a message for each element."
      raise ValueError(site.fault(expected, "them batched by vmap", advice))
  results = mpi_p.bind(token, *operands, **params)
  data = range(1, 1 + op.data_results)
  return results, [1 if i in data else None for i in range(len(results))]


ad.primitive_jvps[mpi_p] = _jvp
ad.primitive_transposes[mpi_p] = _transpose
batching.fancy_primitive_batchers[mpi_p] = _batch
