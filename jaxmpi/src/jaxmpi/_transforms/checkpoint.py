"""Rematerialization that replays messages instead of saving them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmpi._core.primitive import mpi_p
from jaxmpi._runtime import jax_internals
from jaxmpi._runtime.wire import Role


def checkpoint(
  f: Callable[..., Any],
  *,
  policy: Callable[..., Any] | None = None,
  **options: Any,
) -> Callable[..., Any]:
  """As `jax.checkpoint`, but the backward pass replays `f`'s messages.

  `jax.checkpoint` saves every message, since the peer may not be recomputing.
  This saves none but those of integers, booleans and keys, so it must enclose
  both ends of each message. A replayed wildcard matches what it matched before.

  A `while_loop` that communicates can be differentiated inside it, if all ranks
  take the same steps.

  Args:
    f: the function to recompute.
    policy: as for `jax.checkpoint`. It is not asked about messages.
    **options: `jax.checkpoint`'s other keywords.
  """
  policy = policy or jax.checkpoint_policies.nothing_saveable
  return jax.checkpoint(f, policy=Replaying(policy), **options)


@dataclasses.dataclass(frozen=True)
class Replaying:
  """A policy by which `_partial_eval` knows that it is to replay."""

  policy: Callable[..., Any]

  def __call__(self, *args: Any, **params: Any) -> Any:
    return self.policy(*args, **params)


class _Around(Replaying):
  """That of a `jax.checkpoint`, where it meets a `checkpoint` inside it.

  It saves the messages, as a peer may have no such outer one. But the peer will
  replay them for the inner one. So it leaves idle replays there, whose results
  nothing uses, and which only the inner one may place.
  """


def _partial_eval(
  policy: Callable[..., Any],
  unknown: Sequence[bool],
  staged: Sequence[bool],
  eqn: core.JaxprEqn,
) -> tuple[Any, Any, list[bool], list[bool], list[Any]]:
  """Splits a call between the forward pass and the recomputation.

  Returns the equation for each, which results are unknown, which the
  recomputation has, and what must be saved for it.
  """
  yes, no = [True] * len(eqn.outvars), [False] * len(eqn.outvars)
  saved = [v for v, has in zip(eqn.invars, staged, strict=True) if not has]
  extras = eqn.params["extras"]
  if any(unknown):
    return None, eqn, yes, yes, saved
  if extras.idle_replay:
    if type(policy) is Replaying:
      extras = extras._replace(idle_replay=False)
    return (
      None,
      eqn.replace(params=eqn.params | {"extras": extras}),
      yes,
      yes,
      saved,
    )
  # Only a call that is always active is sure to be differentiated by its peer.
  if (
    isinstance(policy, Replaying)
    and jax_internals.always_active in eqn.effects
    and (again := _replay(eqn, idle=type(policy) is _Around))
  ):
    # What names the call in the forward pass is saved, not computed again.
    saved += eqn.outvars
    has = [v in again.outvars or v in again.invars for v in eqn.outvars]
    return eqn, again, no, has, [v for v in saved if v in again.invars]
  return eqn, None, no, no, []


def _replay(eqn: core.JaxprEqn, idle: bool) -> core.JaxprEqn | None:
  extras = eqn.params["extras"]
  operands, origin, live = extras.operands(eqn.invars[1:])
  results, number, heard = extras.results(eqn.outvars[1:])
  if (replay := eqn.params["op"].replay(operands, results)) is None:
    return None
  op, operands = replay
  origin = number or origin
  invars = [eqn.invars[0], *operands, *filter(None, [origin, live])]
  outvars = [eqn.outvars[0], *results, *filter(None, [heard])]
  return eqn.replace(
    invars=invars,
    outvars=[core.Var(v.aval) if idle or v in invars else v for v in outvars],
    params={
      "op": op,
      "site": eqn.params["site"]._replace(role=Role.REPLAY),
      "extras": extras._replace(
        follows=origin is not None, numbered=False, idle_replay=idle
      ),
    },
  )


def _partial_eval_checkpoint(
  policy: Callable[..., Any], unknown: Any, staged: Any, eqn: core.JaxprEqn
) -> Any:
  inner = eqn.params["policy"]
  if isinstance(inner, Replaying) and not isinstance(policy, Replaying):
    policy = _Around(policy)
  return _jaxs_rule(policy, unknown, staged, eqn)


_rules = jax_internals.partial_eval_jaxpr_custom_rules
_jaxs_rule = _rules[jax_internals.remat_p]
_rules[mpi_p] = _partial_eval
_rules[jax_internals.remat_p] = _partial_eval_checkpoint
