"""The environment variables. They are read once, at import."""

import math
import os

from mpi4py import MPI

stage = False  # JAXMPI_STAGE
check = False  # JAXMPI_CHECK
timeout = 0.0  # JAXMPI_TIMEOUT

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "")


def read(world: MPI.Intracomm) -> None:
  """Sets the variables above. This is collective."""
  global stage, check, timeout
  stage = _switch("JAXMPI_STAGE")
  # Some launchers pass a variable on to the ranks of the first node only.
  check = world.allreduce(_switch("JAXMPI_CHECK"), MPI.MAX)
  timeout = world.allreduce(_seconds("JAXMPI_TIMEOUT"), MPI.MAX)


def _switch(name: str) -> bool:
  text = os.environ.get(name, "")
  if (word := text.strip().lower()) not in _ON + _OFF:
    raise ValueError(
      f"jaxmpi: expected {name} to be 1 or 0, but found {text!r}."
    )
  return word in _ON


def _seconds(name: str) -> float:
  text = os.environ.get(name, "")
  try:
    seconds = float(text.strip() or 0)
  except ValueError:
    seconds = math.nan
  if not seconds >= 0:
    raise ValueError(
      f"jaxmpi: expected {name} to be a number of seconds, such as 300, or 0 "
      f"for no limit, but found {text!r}."
    )
  return seconds
