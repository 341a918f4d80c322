"""The text by which JAXMPI_CHECK compares a collective across ranks."""

from jax.core import ShapedArray

from jaxmpi._core.primitive import Operation
from jaxmpi._core.site import Site
from jaxmpi._runtime import settings
from jaxmpi._runtime.wire import Role

_ROLES = {
  Role.TANGENT: "its tangent",
  Role.BACKWARD: "in the backward pass",
  Role.REPLAY: "replayed",
}


def signature(op: Operation, site: Site, operand: ShapedArray) -> str:
  """What all ranks must agree on. It is empty if nothing is compared."""
  if not (settings.check and site.notes) or (agreed := op.agreed()) is None:
    return ""
  arguments = [site.notes.operand] if site.notes.operand else []
  arguments += [f"{name}={value!r}" for name, value in agreed.items()]
  parts = [f"{site.name}({', '.join(arguments)})"]
  if batch := operand.shape[1:-1]:
    parts.append(f"under vmap of {' by '.join(map(str, batch))}")
  if site.role != Role.PRIMAL:
    parts.append(f"{_ROLES[site.role]}, as {type(op).__name__}")
  elif site.notes.differentiated:
    parts.append("under differentiation")
  return ", ".join(parts)
