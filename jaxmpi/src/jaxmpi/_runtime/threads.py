"""Keeps one thread's first call of a `jit` from holding up another's.

JAX makes a thread wait while another is in the first call with the same
signature. That call may itself be waiting, for a message that depends on the
thread that it holds up. So each thread gets entries of its own in that cache.
They still share their traces and their compiled programs.
"""

import sys
import threading
from types import FrameType
from typing import Any

from jaxmpi._runtime import jax_internals


def keep_apart() -> None:
  """It applies to the threads that start from now on."""
  key = jax_internals.int_state(
    "jaxmpi_thread", 0, "The calling thread.", include_in_jit_key=True
  )
  profiler = threading.getprofile()

  def on_start(frame: FrameType, event: Any, argument: Any) -> None:
    key.set_local(threading.get_ident())
    sys.setprofile(profiler)
    if profiler:
      profiler(frame, event, argument)

  threading.setprofile(on_start)
