"""Runs a Python program on stock JAX and on the installed fork."""

import os
import pathlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

ROOT = pathlib.Path(__file__).resolve().parents[1]
_LIMIT_SECONDS = 1200


def _output(*arguments, **env):
  done = subprocess.run(
    [sys.executable, *arguments],
    env={**os.environ, "JAX_PLATFORMS": "cpu", **env},
    capture_output=True,
    text=True,
    timeout=_LIMIT_SECONDS,
  )
  assert done.returncode == 0, done.stderr
  return done.stdout


def outputs(*arguments, **env):
  """What `python *arguments` prints on stock JAX, and on the fork."""
  stock = _output(
    *("-c", "import sdist; print(sdist.stock(sdist.read_pin()))"),
    PYTHONPATH=str(ROOT / "build"),
  ).splitlines()[-1]
  with ThreadPoolExecutor() as pool:
    sides = {**env, "PYTHONPATH": stock}, env
    return list(pool.map(lambda env: _output(*arguments, **env), sides))
