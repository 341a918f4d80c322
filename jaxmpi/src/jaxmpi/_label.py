"""The text by which C++ names a call, and compares it across ranks."""

import dataclasses

from jax.core import ShapedArray

from jaxmpi import _settings
from jaxmpi._message_ops import Enveloped
from jaxmpi._primitive import Operation
from jaxmpi._site import Notes, Role, Site
from jaxmpi._uneven_ops import Alltoallv

_ROLES = {
  Role.TANGENT: "its tangent",
  Role.BACKWARD: "in the backward pass",
  Role.REPLAY: "replayed",
}


def label(op: Operation, site: Site, operand: ShapedArray) -> str:
  """As Label in native/call.h."""
  if site.notes is None:
    return site.name
  parts = [site.name, site.notes.source]
  if _settings.CHECK and not isinstance(op, Enveloped):
    parts.append(_signature(op, site, site.notes, operand))
  return "\x1f".join(parts).encode(errors="backslashreplace").decode()


def _signature(
  op: Operation, site: Site, notes: Notes, operand: ShapedArray
) -> str:
  """What all ranks of a collective must agree on."""
  # The counts of an alltoallv differ by rank, so its handler compares them.
  fields = {} if isinstance(op, Alltoallv) else dataclasses.asdict(op)
  arguments = [notes.operand] if notes.operand else []
  for name, value in fields.items():
    arguments.append(f"{'op' if name == 'reducer' else name}={value!r}")
  parts = [f"{site.name}({', '.join(arguments)})"]
  if batch := operand.shape[1:-1]:
    parts.append(f"under vmap of {' by '.join(map(str, batch))}")
  if site.role != Role.PRIMAL:
    parts.append(f"{_ROLES[site.role]}, as {type(op).__name__}")
  elif notes.differentiated:
    parts.append("under differentiation")
  return ", ".join(parts)
