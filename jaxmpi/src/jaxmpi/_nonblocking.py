"""Messages that are posted now, and waited for later."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike
from mpi4py import MPI

from jaxmpi import _communicator, _envelope
from jaxmpi._dispatch import run
from jaxmpi._packing import Packed, PyTree
from jaxmpi._point_to_point import Source, delivered, source_kind
from jaxmpi._primitive import Chain, Token
from jaxmpi._request_ops import Irecv, Isend, WaitRecv, WaitSend
from jaxmpi._site import Site, call_site


@jax.tree_util.register_pytree_node_class
class Request:
  """A message in flight, from `isend` or `irecv`. Pass it to `wait` once.

  It is a pytree, whose structure does not depend on the peer or the tag.
  """

  def __init__(
    self,
    comm: _communicator.Communicator,
    tickets: Sequence[Array],
    origin: Array | None = None,
    buffer: PyTree = None,
  ) -> None:
    self._comm = comm
    self._tickets = tickets  # One for each dtype.
    self._origin = origin  # None for a send.
    self._buffer = buffer
    # These two are lost at the edge of a jit or a loop, and only save work.
    self._source = Source.TRACED
    self._waited_in: object = None

  def tree_flatten(self) -> tuple[Any, _communicator.Communicator]:
    return (self._tickets, self._origin, self._buffer), self._comm

  @classmethod
  def tree_unflatten(cls, comm: Any, children: Any) -> Request:
    return cls(comm, *children)

  def __repr__(self) -> str:
    return f"<jaxmpi.Request of {'isend' if self._origin is None else 'irecv'}>"


def isend(
  x: PyTree,
  dest: ArrayLike,
  *,
  tag: ArrayLike = 0,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Starts to send a copy of `x` to rank `dest`, and returns a `Request`.

  Adjoint: the wait for a receive.
  """
  site = call_site("isend", comm, outlives_call=True)
  return run(site, token, _isend, (), x, _envelope.outgoing(site, dest, tag))


def irecv(
  x: PyTree,
  source: ArrayLike = MPI.ANY_SOURCE,
  *,
  tag: ArrayLike = MPI.ANY_TAG,
  comm: MPI.Intracomm | None = None,
  token: Token | None = None,
) -> Any:
  """Starts to receive from rank `source`, and returns a `Request`.

  `x` gives the shape and dtype. From `ANY_SOURCE`, it must have only one dtype.

  Adjoint: nothing, as `wait` sends the derivative.
  """
  site = call_site("irecv", comm, outlives_call=True)
  origin = _envelope.incoming(site, source, tag, None)
  kind = source_kind(source)
  result = run(site, token, _irecv, (kind,), x, origin)
  (result if token is None else result[0])._source = kind
  return result


def wait(request: PyTree, *, token: Token | None = None) -> Any:
  """Waits for a request, or for each in a pytree of them.

  Returns the message for `irecv` and None for `isend`, in the same pytree. A
  request must be posted and waited for under the same transformations.

  Adjoint: `isend` for a receive, and nothing for a send.
  """
  site = call_site("wait", None)
  requests, tree = jax.tree.flatten(request, lambda r: isinstance(r, Request))
  trace = core.get_opaque_trace_state()
  _check(site, requests, trace)
  sources = tuple(r._source for r in requests)
  returned = run(site, token, _wait, (sources,), requests)
  for r in requests:
    r._waited_in = trace
  if token is None:
    return jax.tree.unflatten(tree, returned)
  result = jax.tree.unflatten(tree, returned[0])
  return returned[1] if result is None else (result, returned[1])


def _check(site: Site, requests: Sequence[Any], trace: object) -> None:
  seen = set()
  for r in requests:
    if not isinstance(r, Request):
      expected = "requests from jaxmpi's isend or irecv"
      raise TypeError(site.fault(expected, type(r).__name__))
    if id(r) in seen or (r._waited_in is not None and r._waited_in == trace):
      found = "one that was already waited for"
      raise ValueError(site.fault("a request in flight", found))
    seen.add(id(r))
    if not _communicator.is_live(r._comm):
      raise ValueError(site.fault("a live communicator", "one that was freed"))
    if any(ticket.shape != _envelope.AVAL.shape for ticket in r._tickets):
      advice = "Wait under the same vmap, or scan over what a scan stacked."
      raise ValueError(site.fault("one request", "a stack of them", advice))


def _isend(chain: Chain, x: PyTree, to: Array) -> Request:
  tickets = [chain.bind(Isend(), row, to)[1] for row in Packed(x).buffers]
  return Request(chain.comm, tickets)


def _irecv(chain: Chain, source: Source, x: PyTree, origin: Array) -> Request:
  rows = Packed(x).buffers
  if source == Source.ANY and len(rows) > 1:
    expected = "one dtype in a message from ANY_SOURCE"
    advice = "Each could come from another rank. Name the source, or use recv."
    raise ValueError(chain.site.fault(expected, len(rows), advice))
  op = Irecv(alone=len(rows) == 1)
  tickets = [chain.bind(op, row[:0], origin)[1] for row in rows]
  return Request(chain.comm, tickets, origin, x)


def _wait(
  chain: Chain, sources: Sequence[Source], requests: Sequence[Request]
) -> list[PyTree]:
  results: list[PyTree] = []
  for source, r in zip(sources, requests, strict=True):
    chain.site = chain.site._replace(comm=r._comm)
    if r._origin is None:
      for ticket in r._tickets:
        chain(WaitSend(), jnp.zeros(0, bool), ticket)
      results.append(None)
      continue
    packed = Packed(r._buffer)
    rows = [
      chain(WaitRecv(), row[:0], r._origin, ticket)
      for row, ticket in zip(packed.buffers, r._tickets, strict=True)
    ]
    results.append(delivered(source, r._origin, r._buffer, packed, rows))
  return results
