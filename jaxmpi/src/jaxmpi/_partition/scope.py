"""What `on_blocks` must know of the `on_global` that it is in."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from jaxmpi._domains.specs import Spec


@dataclasses.dataclass
class Scope:
  """One trace of a function of whole arrays.

  Attributes:
    anchor: an empty array that each `on_blocks` takes, and that is always
      differentiated and batched. So ranks treat the call alike, even if its
      function captures a traced value on one and a constant on another.
    outside: the traces around the call of `on_global`.
    captured: the tracers of those that functions of blocks have captured.
    specs: those of the calls of `on_blocks`.
  """

  anchor: Any = None
  outside: list[Any] = dataclasses.field(default_factory=list)
  captured: dict[int, Any] = dataclasses.field(default_factory=dict)
  specs: list[Spec] = dataclasses.field(default_factory=list)

  def is_outside(self, tracer: jax.core.Tracer) -> bool:
    # JAX makes a new trace with the same tag when it resumes a transformation.
    key = lambda trace: getattr(trace, "tag", trace)
    return any(key(tracer._trace) is key(trace) for trace in self.outside)

  def anchors(self) -> list[Any]:
    """None in a function with a custom rule, which may not capture one."""
    for trace in traces():
      if self.anchor is None or trace is self.anchor._trace:
        break
      info = getattr(getattr(trace, "frame", None), "debug_info", None)
      if info and info.traced_for.startswith(("custom_jvp", "custom_vjp")):
        return []
    return [] if self.anchor is None else [self.anchor]


def traces() -> list[Any]:
  """The current trace, and those around it."""
  with core.take_current_trace() as trace:
    found: list[Any] = [trace]
  while parent := getattr(found[-1], "parent_trace", None):
    found.append(parent)
  return found


current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar(
  "scope", default=None
)


@contextlib.contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
  token = current.set(scope)
  try:
    yield
  finally:
    current.reset(token)
