"""Starts MPI jobs for the tests, each with a time limit."""

import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap
import unittest

TIME_LIMIT = 180  # Seconds. Only a hang should reach it, on a busy machine too.
# The path that a GPU's arrays take, with the diagnostics on.
STAGED = {"JAXMPI_STAGE": "1", "JAXMPI_CHECK": "1", "JAXMPI_TIMEOUT": "150"}
ON_GPU = os.environ.get("JAXMPI_TEST_GPU") == "1"


def skip_on_gpu():
  if ON_GPU:
    raise unittest.SkipTest("A GPU calls back to the host.")


def start(ranks, *args, env=None, **options):
  """Starts `python *args` on `ranks` ranks."""
  mpiexec = pathlib.Path(sys.executable).with_name("mpiexec")
  settings = {
    "JAX_PLATFORMS": "cuda,cpu" if ON_GPU else "cpu",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The ranks share one GPU.
    # Waiting ranks sleep, as there may be more of them than cores.
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # A rank that is bound to one core has one thread in which to wait.
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    # Open MPI would refuse to run as root, or with more ranks than cores.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
  }
  return subprocess.Popen(
    [mpiexec if mpiexec.exists() else "mpiexec", "-n", str(ranks)]
    + [sys.executable, *args],
    env=os.environ | settings | (env or {}),
    stdin=subprocess.DEVNULL,
    text=True,
    **options,
  )


def stop(job):
  job.terminate()  # mpiexec passes this on to the ranks.
  try:
    job.wait(10)
  except subprocess.TimeoutExpired:
    job.kill()
    job.wait()


def run(ranks, *args, env=None):
  """Runs `python *args` to its end, and returns a `CompletedProcess`."""
  pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
  with start(ranks, *args, env=env, **pipes) as job:
    try:
      stdout, stderr = job.communicate(timeout=TIME_LIMIT)
    finally:
      stop(job)
  return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def compile_c(source, library):
  """Makes the shared library at the path `library`."""
  command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
  subprocess.run(command, input=source, text=True, check=True)


PRELUDE = """\
import jax, jax.numpy as jnp, jaxmpi
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
"""
# With this a deadlock is found in about a second, in place of twenty.
IMPATIENT = """\
import ctypes, threading, time
native, world, peer = jaxmpi._runtime.library.native, MPI.COMM_WORLD, 1 - rank
ctypes.c_double.in_dll(native, "jaxmpi_patience_seconds").value = 0.5
"""


def run_script(ranks, source, env=None):
  """Runs `PRELUDE` and then `source` as a job of its own."""
  with tempfile.TemporaryDirectory() as folder:
    script = pathlib.Path(folder, "script.py")
    script.write_text(PRELUDE + textwrap.dedent(source))
    return run(ranks, script, env=env)


def run_impatient(ranks, source, env=None):
  return run_script(ranks, IMPATIENT + textwrap.dedent(source), env)
