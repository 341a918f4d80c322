"""The text by which ranks compare a call. They send only its digest."""

import hashlib

from jax.core import ShapedArray

from jaxmpi._core.primitive import Operation
from jaxmpi._core.site import Site
from jaxmpi._runtime.wire import Role

_LONGEST = 2000  # Characters of a text that are shown.
_ROLES = {
  Role.TANGENT: "its tangent",
  Role.BACKWARD: "in the backward pass",
  Role.REPLAY: "replayed",
}


def signature(
  op: Operation, site: Site, operand: ShapedArray
) -> tuple[str, int]:
  """What all ranks of a collective, or both ends of a message, must agree on.

  Returns it as text and as a digest, which is never 0.
  """
  agreed = op.agreed()
  arguments = [site.contents.text] if site.contents.text else []
  if agreed is None:
    parts = arguments
  else:
    arguments += [f"{name}={value!r}" for name, value in agreed.items()]
    parts = [f"{site.name}({', '.join(arguments)})"]
  if site.context:
    parts.append(site.context)
  if batch := operand.shape[1:-1]:
    parts.append(f"under vmap of {' by '.join(map(str, batch))}")
  if site.order:
    order = f" of order {site.order}" * (site.order > 1)
    parts.append(f"under differentiation{order}")
  if site.looped:
    parts.append("inside a while_loop")
  if site.role != Role.PRIMAL:
    kind = f", as {type(op).__name__}" * (agreed is not None)
    parts.append(f"{_ROLES[site.role]}{kind}")
  text = ", ".join(parts)
  # Each dtype of a pytree is a call of its own.
  data = f"{text} {operand.dtype}".encode(errors="backslashreplace")
  digest = hashlib.blake2b(data, digest_size=8).digest()
  if len(text) > _LONGEST:
    half = _LONGEST // 2
    text = f"{text[:half]} ...[digest {digest.hex()}]... {text[-half:]}"
  return text, int.from_bytes(digest, signed=True) or 1
