"""All that `import jaxmpi` does to the process, in order.

Other modules only define things, such as a primitive and its rules.
"""

# This import refuses stock JAX. It precedes that of mpi4py, which starts MPI.
from jaxmpi._runtime import jax_internals

# isort: split
import os

from jax.extend import source_info_util
from jax.interpreters import ad
from mpi4py import MPI

from jaxmpi._checks import signatures
from jaxmpi._core import kept_operands, lowering, primitive, rules, unrolling
from jaxmpi._runtime import (
  communicators,
  failures,
  hashing,
  library,
  mpi4py_calls,
  mpi4py_receives,
  queued,
  settings,
  threads,
  world,
)
from jaxmpi._transforms import jacobians, loops, transposition


def start() -> None:
  _require_mpi()
  # From here on ranks wait for each other, so an error must end them all.
  failures.install_hooks()
  world.warn_if_alone()
  comm = world.find()
  world.await_all(comm)
  settings.read(comm)

  queued.track(primitive.mpi_effect)
  library.load(comm)
  library.start(settings.check, settings.timeout)
  communicators.track(comm)
  communicators.release_at_finalize()
  hashing.install()
  mpi4py_calls.install()
  if library.loses_wildcards:
    mpi4py_receives.install()
  threads.keep_apart()

  # JAX then takes the user's line, and not one of ours, as a call's source.
  source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)
  jax_internals.register_ordered_effect(primitive.MpiEffect)
  rules.register()
  loops.register()
  unrolling.register()
  kept_operands.register()
  lowering.register(signatures.signature, stage_on_cpu=settings.stage)
  ad.linear_map_hooks += [jacobians.hook, transposition.hook]


def _require_mpi() -> None:
  if not MPI.Is_initialized() or MPI.Is_finalized():
    raise ImportError("jaxmpi must be imported while MPI is initialized.")
  if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
    raise ImportError(
      "jaxmpi needs MPI_THREAD_MULTIPLE, as XLA calls MPI from its own "
      f"threads, but MPI was started with thread level {MPI.Query_thread()}. "
      "Leave mpi4py.rc.thread_level at 'multiple', and use an MPI that "
      "supports it."
    )
