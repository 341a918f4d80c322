"""The collectives in which each rank has its own number of rows."""

from dataclasses import dataclass

from jax import Array

from jaxmpi._collective_ops import Rows, summed
from jaxmpi._communicator import Communicator
from jaxmpi._primitive import Chain, Operation

type Counts = tuple[int, ...]


@dataclass(frozen=True)
class Allgatherv(Operation):
  counts: Counts

  def rows(self, comm: Communicator) -> Rows:
    return self.counts[comm.rank], sum(self.counts)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return summed(chain, SumScatterv(self.counts), ct)


@dataclass(frozen=True)
class SumScatterv(Operation):
  counts: Counts

  def rows(self, comm: Communicator) -> Rows:
    return sum(self.counts), self.counts[comm.rank]

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Allgatherv(self.counts), ct)


@dataclass(frozen=True)
class Gatherv(Operation):
  root: int
  counts: Counts

  def rows(self, comm: Communicator) -> Rows:
    return self.counts[comm.rank], sum(self.counts) * (comm.rank == self.root)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Scatterv(self.root, self.counts), ct)


@dataclass(frozen=True)
class Scatterv(Operation):
  root: int
  counts: Counts

  def rows(self, comm: Communicator) -> Rows:
    return sum(self.counts) * (comm.rank == self.root), self.counts[comm.rank]

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Gatherv(self.root, self.counts), ct)


@dataclass(frozen=True)
class Alltoallv(Operation):
  sendcounts: Counts
  recvcounts: Counts

  def rows(self, comm: Communicator) -> Rows:
    return sum(self.sendcounts), sum(self.recvcounts)

  def adjoint(self, chain: Chain, ct: Array) -> Array:
    return chain(Alltoallv(self.recvcounts, self.sendcounts), ct)
