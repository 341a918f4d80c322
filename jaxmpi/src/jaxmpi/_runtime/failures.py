"""Makes an uncaught exception or Ctrl-C on one rank end them all."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mpi4py import MPI

from jaxmpi._runtime.library import native


def install_hooks() -> None:
  excepthook, thread_excepthook = sys.excepthook, threading.excepthook
  rank, size, pid = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, os.getpid()

  def on_exception(kind: type[BaseException], *details: Any) -> None:
    with _then_abort(kind, rank, size, pid):
      excepthook(kind, *details)

  def on_thread_exception(args: threading.ExceptHookArgs) -> None:
    with _then_abort(args.exc_type, rank, size, pid):
      thread_excepthook(args)

  sys.excepthook, threading.excepthook = on_exception, on_thread_exception
  # Python cannot raise KeyboardInterrupt while its main thread waits in MPI.
  if (
    threading.current_thread() is threading.main_thread()
    and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    and not _interactive()
  ):
    signal.signal(signal.SIGINT, _on_interrupt)
    native.jaxmpi_notice_interrupts()


def _interactive() -> bool:
  return hasattr(sys, "ps1") or bool(sys.flags.inspect)


@contextlib.contextmanager
def _then_abort(
  kind: type[BaseException], rank: int, size: int, pid: int
) -> Iterator[None]:
  try:
    yield
  finally:
    # A forked worker is no rank.
    alone = size == 1 or os.getpid() != pid or MPI.Is_finalized()
    if not (alone or _interactive() or kind is SystemExit):
      message = f"jaxmpi on rank {rank}: uncaught {kind.__name__} ends the job"
      with contextlib.suppress(Exception):  # A stream may be closed.
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
      # A launcher drops the output that it has not yet forwarded at an abort.
      time.sleep(0.2)
      MPI.COMM_WORLD.Abort(1)


def _on_interrupt(number: int, frame: FrameType | None) -> None:
  native.jaxmpi_answer_interrupt()
  signal.default_int_handler(number, frame)
