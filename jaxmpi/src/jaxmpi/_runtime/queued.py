"""The calls that have returned to Python, and have yet to run."""

from typing import Any

import jax
from jax.extend import core

from jaxmpi._runtime import jax_internals

_effect: core.Effect


def track(effect: core.Effect) -> None:
  """`effect` is the one that orders our calls."""
  global _effect
  _effect = effect


def wait_for_this_thread() -> None:
  if token := jax_internals.runtime_tokens.current_tokens.get(_effect):
    token.block_until_ready()


def on_any_thread() -> list[Any]:
  """Arrays that become ready once those calls have run."""
  return jax_internals.pending_on_any_thread(_effect)


def wait_for_all_threads() -> None:
  jax.effects_barrier()
  jax.block_until_ready(on_any_thread())
