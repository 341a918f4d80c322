"""How each primitive works on blocks. Importing a file registers its rules."""

from jaxmpi._partition.rules import (
  callbacks,
  control_flow,
  creation,
  fft,
  independent,
  reductions,
  reshaping,
  scatters,
  slicing,
  takes,
)

__all__ = [
  "callbacks",
  "control_flow",
  "creation",
  "fft",
  "independent",
  "reductions",
  "reshaping",
  "scatters",
  "slicing",
  "takes",
]
