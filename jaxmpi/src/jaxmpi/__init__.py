"""Differentiable MPI for JAX.

Write the forward program. `jax.grad` on every rank then gives that rank's part
of the gradient of the sum of all ranks' losses.

Every operation takes a pytree of arrays, and two keywords:

- `comm`: an intracommunicator of mpi4py. The default is a private duplicate of
  `COMM_WORLD`, which makes importing this package collective.
- `token`: from `jax.lax.create_token`. With one, a call returns
  `(result, token)`, or only the token where the result is None. Calls run in
  program order without it.

In the docstrings, `P` is the size of the communicator.
"""

import importlib.metadata

from jaxmpi import _once

# isort: split
from jaxmpi import _startup
from jaxmpi._domains.ghosts import Ghosts
from jaxmpi._domains.grid import Grid
from jaxmpi._domains.route import route
from jaxmpi._domains.saving import restore, save
from jaxmpi._domains.specs import Blocks
from jaxmpi._ops.all_to_all import allgather, alltoall, barrier, reduce_scatter
from jaxmpi._ops.allreduce import allreduce
from jaxmpi._ops.linalg import norm, vdot
from jaxmpi._ops.messages import recv, send, sendrecv
from jaxmpi._ops.requests import Request, irecv, isend, wait
from jaxmpi._ops.rooted import bcast, gather, reduce, scatter
from jaxmpi._ops.scan import scan
from jaxmpi._ops.shared import from_shared, sum_to_shared
from jaxmpi._ops.uneven import allgatherv, alltoallv, gatherv, scatterv
from jaxmpi._partition.gathers import GatherWarning
from jaxmpi._partition.on_blocks import on_blocks
from jaxmpi._partition.on_global import on_global
from jaxmpi._transforms.check_grads import check_grads
from jaxmpi._transforms.checkpoint import checkpoint
from jaxmpi._transforms.stop_gradient import stop_gradient

__version__ = importlib.metadata.version("jaxmpi")

__all__ = [
  "Blocks",
  "GatherWarning",
  "Ghosts",
  "Grid",
  "Request",
  "allgather",
  "allgatherv",
  "allreduce",
  "alltoall",
  "alltoallv",
  "barrier",
  "bcast",
  "check_grads",
  "checkpoint",
  "from_shared",
  "gather",
  "gatherv",
  "irecv",
  "isend",
  "norm",
  "on_blocks",
  "on_global",
  "recv",
  "reduce",
  "reduce_scatter",
  "restore",
  "route",
  "save",
  "scan",
  "scatter",
  "scatterv",
  "send",
  "sendrecv",
  "stop_gradient",
  "sum_to_shared",
  "vdot",
  "wait",
]

if _once.is_first():
  _startup.start()
  _once.remember()
