"""How the primitive is differentiated, transposed and batched."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad, batching

from jaxmpi._core.extras import Extras
from jaxmpi._core.primitive import Chain, Operation, has_derivative, mpi_p
from jaxmpi._core.site import Site
from jaxmpi._runtime import jax_internals
from jaxmpi._runtime.wire import Role


def register() -> None:
  ad.primitive_jvps[mpi_p] = _jvp
  ad.primitive_transposes[mpi_p] = _transpose
  ad.takes_maybe_zero.add(mpi_p)
  batching.fancy_primitive_batchers[mpi_p] = _batch


def _zero(x: Array) -> ad.Zero:
  return ad.Zero(jax.typeof(x).to_tangent_aval())


def _jvp(
  primals: Sequence[Any],
  tangents: Sequence[Any],
  *,
  op: Operation,
  site: Site,
  extras: Extras,
) -> tuple[list[Any], list[Any]]:
  operands, origin, live = extras.operands(primals[1:])
  if not has_derivative(operands[0]):
    token, *results = mpi_p.bind(*primals, op=op, site=site, extras=extras)
    return [token, *results], [tangents[0], *map(_zero, results)]
  site = site._replace(order=site.order + 1)
  role = site.role or Role.TANGENT
  tangent = Chain(site._replace(role=role), tangents[0], origin)
  primal = Chain(site, primals[0], origin, heir=tangent, live=live)
  data = [ad.instantiate_zeros(t) for t in tangents[1 : 1 + op.data_operands]]
  ys, dys = op.jvp(primal, tangent, operands, data)
  results = [*ys, *[tangent.origin] * extras.numbered]
  if extras.marked:
    results += primal.heard or [np.zeros(site.contents.flags_shape, bool)]
  zeros = map(_zero, results[len(dys) :])
  return [primal.token, *results], [tangent.token, *dys, *zeros]


def _transpose(
  cts: Sequence[Any],
  token: Any,
  *args: Any,
  op: Operation,
  site: Site,
  extras: Extras,
) -> list[Any]:
  operands, origin, _ = extras.operands(args)
  chain = Chain(site._replace(role=Role.BACKWARD), ad.instantiate_zeros(cts[0]))
  if not ad.is_undefined_primal(origin):
    chain.origin = origin
  given = [
    ad.instantiate_zeros(jax_internals.value_of(ct))
    for ct in cts[1 : 1 + op.data_results]
  ]
  data: list[Any] = []
  if has_derivative(given[0]) and op.sends_flags and len(given) > 1:
    data = _transpose_leaves(
      op, chain, cts[1 : 1 + len(given)], given, operands
    )
  elif has_derivative(given[0]):
    # A mark is -0, which some floats of 8 bits lack.
    if len(given) == 1 and given[0].dtype.itemsize > 1:
      live = jax_internals.live_of(cts[1]) if given[0].size else np.False_
      chain.live = np.True_ if live is None else live
    data = [
      _flagged(ct, chain, op) for ct in op.transpose(chain, given, *operands)
    ]
  return [chain.token, *data, *[None] * (len(args) - len(data))]


def _transpose_leaves(
  op: Operation,
  chain: Chain,
  cts: Sequence[Any],
  given: Sequence[Array],
  operands: Sequence[Any],
) -> list[Any]:
  """For an operation that has an operand and a result for each leaf."""
  lives = [jax_internals.live_of(ct) for ct in cts]
  chain.live = jnp.array([live is None or live for live in lives])
  results = op.transpose(chain, given, *operands)
  return [
    y if live is None else ad.MaybeZero(y, heard)
    for y, live, heard in zip(results, lives, chain.heard[0], strict=True)
  ]


def _flagged(ct: Array, chain: Chain, op: Operation) -> Any:
  """Makes `ct` count as a symbolic zero, if all that it came from were."""
  if chain.live is None or (op.collective and chain.live is np.True_):
    return ct if ct.size else None
  live = jax_internals.either([chain.live] * op.collective + chain.heard)
  return None if live is np.False_ or not ct.size else ad.MaybeZero(ct, live)


def _batch(
  axis: Any,
  args: Sequence[Any],
  dims: Sequence[Any],
  *,
  op: Operation,
  site: Site,
  extras: Extras,
) -> tuple[Sequence[Any], list[int | None]]:
  # A peer cannot know which of our operands are batched, so all of them are.
  token, *operands = args
  own = len(extras.operands(operands)[0])
  for i, (x, dim) in enumerate(zip(operands, dims[1:], strict=True)):
    if i < op.data_operands + op.index_operands:
      x = batching.bdim_at_front(x, dim, axis.size)
      operands[i] = jnp.swapaxes(x, 0, 1)
    elif dim is not None and i >= own:  # Copies of a number, or flags.
      operands[i] = jnp.max(x, dim, initial=np.zeros((), x.dtype))
    elif dim is not None and op.batched_envelopes_are_copies():
      operands[i] = jnp.take(x, 0, dim)
    elif dim is not None:
      expected = "one peer and one tag for the whole batch"
      advice = "Use jax.lax.map to send a message for each element."
      raise ValueError(site.fault(expected, "them batched by vmap", advice))
  results = mpi_p.bind(token, *operands, op=op, site=site, extras=extras)
  data = range(1, 1 + op.data_results)
  return results, [1 if i in data else None for i in range(len(results))]
