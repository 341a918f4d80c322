"""Differentiable MPI for JAX.

Write the forward program. `jax.grad` on every rank then gives that rank's part
of the gradient of the sum of all ranks' losses.

Every operation takes a pytree of arrays, and two keywords:

  comm: an intracommunicator of mpi4py. The default is a private duplicate of
    `COMM_WORLD`, which makes importing this package collective.
  token: from `jax.lax.create_token`. With one, a call returns
    `(result, token)`, or only the token where the result is None. Calls run in
    program order without it.

In the docstrings, `P` is the size of the communicator.
"""

# First, so that stock JAX is refused before MPI starts.
from jaxmpi import _jax  # noqa: F401

# isort: split
# Next, so that an error in the rest ends the job.
from jaxmpi import _failures  # noqa: F401

# isort: split
from jaxmpi._check_grads import check_grads
from jaxmpi._checkpoint import checkpoint
from jaxmpi._collectives import (
  allgather,
  alltoall,
  barrier,
  bcast,
  gather,
  scatter,
)
from jaxmpi._linalg import norm, vdot
from jaxmpi._nonblocking import Request, irecv, isend, wait
from jaxmpi._point_to_point import recv, send, sendrecv
from jaxmpi._reductions import (
  allreduce,
  from_shared,
  reduce,
  reduce_scatter,
  scan,
  sum_to_shared,
)
from jaxmpi._stop_gradient import stop_gradient
from jaxmpi._uneven import allgatherv, alltoallv, gatherv, scatterv

__all__ = [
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
  "recv",
  "reduce",
  "reduce_scatter",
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
