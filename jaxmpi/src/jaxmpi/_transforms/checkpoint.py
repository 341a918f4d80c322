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

  Args:
    f: the function to recompute.
    policy: as for `jax.checkpoint`. It is not asked about messages.
    **options: `jax.checkpoint`'s other keywords.
  """
  policy = policy or jax.checkpoint_policies.nothing_saveable
  return jax.checkpoint(f, policy=_Replaying(policy), **options)


@dataclasses.dataclass(frozen=True)
class _Replaying:
  """A policy by which `_partial_eval` knows that it is to replay."""

  policy: Callable[..., Any]

  def __call__(self, *args: Any, **params: Any) -> Any:
    return self.policy(*args, **params)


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
  if any(unknown):
    return None, eqn, yes, yes, saved
  # Only a call that is always active is sure to be differentiated by its peer.
  if (
    isinstance(policy, _Replaying)
    and jax_internals.always_active in eqn.effects
  ):
    replay = eqn.params["op"].replay(eqn.invars[1:], eqn.outvars[1:])
    if replay is not None:
      op, operands = replay
      # An envelope from the forward pass is saved, not computed again.
      saved += [v for v in eqn.outvars if v in operands]
      again = eqn.replace(
        invars=[eqn.invars[0], *operands],
        outvars=[core.Var(v.aval) if v in saved else v for v in eqn.outvars],
        params={
          "op": op,
          "site": eqn.params["site"]._replace(role=Role.REPLAY),
        },
      )
      return eqn, again, no, yes, [v for v in saved if v in again.invars]
  return eqn, None, no, no, []


jax_internals.partial_eval_jaxpr_custom_rules[mpi_p] = _partial_eval
