"""The processes that import jaxmpi together."""

import os
import sys
import time

from mpi4py import MPI

_NOTICE_SECONDS = 30.0
# Where each launcher says how many processes it started.
_LAUNCHERS = {
  "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
  "PMI_SIZE": "a PMI launcher, such as MPICH's mpiexec",
  "SLURM_STEP_NUM_TASKS": "srun",
}


def find() -> MPI.Intracomm:
  """COMM_WORLD, unless `python -m mpi4py.futures` has divided it.

  Its first rank then runs the script alone, and the workers import it later.
  Each side is a world of its own, as it is where the workers are spawned.
  """
  pool = getattr(sys.modules.get("mpi4py.futures._core"), "SharedPool", None)
  if pool is None:
    return MPI.COMM_WORLD
  return MPI.COMM_SELF if pool.on_root else pool.intracomm


def await_all(world: MPI.Intracomm) -> None:
  """Returns once all have begun to import. Says so if that takes long."""
  barrier, start = world.Ibarrier(), time.monotonic()
  while not barrier.Test():
    if time.monotonic() - start > _NOTICE_SECONDS:
      print(
        f"jaxmpi on rank {world.rank}: has waited {_NOTICE_SECONDS:.0f} s for "
        "the other ranks to import jaxmpi, which all must do. It goes on "
        "waiting.",
        file=sys.stderr,
        flush=True,
      )
      start = float("inf")
    time.sleep(0.001)


def warn_if_alone() -> None:
  """It is no error, as a launcher may start independent programs."""
  for variable, launcher in _LAUNCHERS.items():
    started = os.environ.get(variable, "")
    if MPI.COMM_WORLD.size == 1 and started.isdecimal() and int(started) > 1:
      print(
        f"jaxmpi: warning: {started} processes were started by {launcher}, but "
        f"each believes that it is alone. The launcher belongs to another MPI "
        f"than {MPI.get_vendor()[0]}, which mpi4py loaded. Use that MPI's own "
        "mpiexec, or pass srun the --mpi that it needs.",
        file=sys.stderr,
      )
      return
