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


def _homes(ids: Integers, size: int) -> Integers:
  mixed = ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
  return (mixed * np.uint64(size) >> np.uint64(32)).view(np.int64)


def find_owners(
  site: Site, comm: MPI.Intracomm, owned: Integers, wanted: Integers
) -> Owners:
  """Where each of `wanted` is. It is fastest if they are sorted."""
  claims = Post(comm, _homes(owned, comm.size))
  ids = claims.there(owned)
  order = np.argsort(ids)
  ids = ids[order]
  # One number for a rank and a row.
  places = claims.there(np.arange(len(owned)) * comm.size + comm.rank)[order]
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
  rows, ranks = np.divmod(answers, comm.size)
  return Owners(ranks, rows)
