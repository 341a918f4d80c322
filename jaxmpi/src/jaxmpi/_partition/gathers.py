"""Says, once, where a program puts a whole array on every rank."""

import sysconfig
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.extend import core

from jaxmpi._runtime import jax_internals

_LIBRARIES = sysconfig.get_path("purelib")


class GatherWarning(UserWarning):
  """`on_global` gathers an array. The result is right, but takes memory."""


class Gather(NamedTuple):
  primitive: str
  array: str
  file: str
  line: int

  @classmethod
  def of(cls, array: str, eqns: Sequence[core.JaxprEqn]) -> "Gather":
    """`eqns` are the one that gathers, and those around it."""
    frames = [
      frame
      for eqn in eqns
      for frame in jax_internals.user_frames(eqn.source_info.traceback)
    ]
    frames.sort(key=lambda frame: frame.file_name.startswith(_LIBRARIES))
    place = (frames[0].file_name, frames[0].start_line) if frames else ("?", 0)
    return cls(eqns[0].primitive.name, array, *place)


_reported: set[Gather] = set()


def report(gathers: Iterable[Gather]) -> None:
  for gather in gathers:
    key = gather._replace(array="")
    if key not in _reported:
      text = (
        f"jaxmpi.on_global gathers {gather.array} for {gather.primitive} at "
        f"{gather.file}:{gather.line}, which cannot work on its blocks. The "
        "result is right. To save the memory, do that step in on_blocks."
      )
      warnings.warn_explicit(text, GatherWarning, gather.file, gather.line)
      _reported.add(key)
