"""Finds which rank owns each id, although no rank holds them all.

Each id has a home, which a hash of it gives. Owners tell the homes what they
hold, and the ranks that need an id ask there.
"""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from jaxmpi._core.site import Site
from jaxmpi._domains.together import together

type Integers = np.ndarray

_BATCH = 1 << 17  # Ids that a rank handles at once. They fit its cache.


class Post:
  """Takes an item to each of `dests`, and can bring an answer back for it.

  Attributes:
    order: the items, sorted by their ranks.
    sent: how many go to each rank.
    received: how many come from each.
  """

  def __init__(self, comm: MPI.Intracomm, dests: Integers) -> None:
    self._comm = comm
    # NumPy sorts narrow integers in linear time.
    narrow = dests.astype(np.min_scalar_type(comm.size))
    self.order = np.argsort(narrow, kind="stable")
    self.sent = np.bincount(dests, minlength=comm.size)
    self.received = np.empty_like(self.sent)
    comm.Alltoall(self.sent, self.received)

  def there(self, items: Integers) -> Integers:
    return self._move(items[self.order], self.sent, self.received)

  def back(self, answers: Integers) -> Integers:
    result = np.empty(len(self.order), answers.dtype)
    result[self.order] = self._move(answers, self.received, self.sent)
    return result

  def _move(self, items: Integers, sent: Integers, got: Integers) -> Integers:
    result = np.empty(got.sum(), items.dtype)
    self._comm.Alltoallv([items, sent], [result, got])
    return result


class Owners(NamedTuple):
  ranks: Integers
  rows: Integers  # Among the ids that the rank owns.


def _hashes(ids: Integers, count: int, multiplier: int) -> Integers:
  mixed = ids.view(np.uint64) * np.uint64(multiplier)
  mixed >>= np.uint64(32)
  mixed *= np.uint64(count)
  mixed >>= np.uint64(32)
  return mixed.view(np.int64)


def _homes(ids: Integers, size: int) -> Integers:
  return _hashes(ids, size, 0x9E3779B97F4A7C15)


def _batches(ids: Integers, count: int) -> list[Integers]:
  """The places of the ids of each batch, which another hash chooses."""
  batch = np.empty(len(ids), np.min_scalar_type(count))
  for i in range(0, len(ids), _BATCH):
    batch[i : i + _BATCH] = _hashes(
      ids[i : i + _BATCH], count, 0xC2B2AE3D27D4EB4F
    )
  order = np.argsort(batch, kind="stable")
  return np.split(order, np.cumsum(np.bincount(batch, minlength=count))[:-1])


def find_owners(
  site: Site, comm: MPI.Intracomm, owned: Integers, wanted: Integers
) -> Owners:
  """Where each of `wanted` is. It is fastest if they are sorted."""
  count = np.array(1 + len(owned) // _BATCH)
  comm.Allreduce(MPI.IN_PLACE, count, MPI.MAX)
  places = np.empty_like(wanted)
  batches = _batches(owned, int(count)), _batches(wanted, int(count))
  for rows, some in zip(*batches, strict=True):
    places[some] = _places(site, comm, owned[rows], rows, wanted[some])
  rows, ranks = np.divmod(places, comm.size)
  return Owners(ranks, rows)


def _places(
  site: Site,
  comm: MPI.Intracomm,
  owned: Integers,
  rows: Integers,
  wanted: Integers,
) -> Integers:
  """For each of `wanted`, one number for its owner and its row there."""
  claims = Post(comm, _homes(owned, comm.size))
  ids = claims.there(owned)
  order = np.argsort(ids)
  ids = ids[order]
  places = claims.there(rows * comm.size + comm.rank)[order]
  with together(comm):
    for i in np.flatnonzero(ids[1:] == ids[:-1])[:1]:
      a, b = sorted(places[i : i + 2] % comm.size)
      who = f"ranks {a} and {b} both own" if a != b else f"rank {a} twice owns"
      raise ValueError(
        site.fault("one owner for each id", f"that {who} id {ids[i]}")
      )

  questions = Post(comm, _homes(wanted, comm.size))
  asked = questions.there(wanted)
  index = np.searchsorted(ids, asked)
  ids, places = np.append(ids, 0), np.append(places, -1)
  answers = questions.back(np.where(ids[index] == asked, places[index], -1))
  with together(comm):
    for orphan in wanted[answers < 0][:1]:
      found = f"that no rank owns id {orphan}"
      raise ValueError(site.fault("an owner for each needed id", found))
  return answers
