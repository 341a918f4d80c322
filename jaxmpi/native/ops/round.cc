#include "ops/round.h"

#include "core/extent.h"
#include "core/poll.h"

namespace jaxmpi {

thread_local std::vector<Round::Posted> Round::posted_;

int Round::WorldRank(int rank) const {
  if (call_.comm->freed) call_.FailAsFreed();
  int world_rank = call_.comm->group->world_ranks[rank];
  if (world_rank == mpi.UNDEFINED) {
    call_.Fail("expected rank %d to be a process of this COMM_WORLD", rank);
  }
  return world_rank;
}

int Round::Tag(int lane) const {
  return 2 * static_cast<int>(call_.comm->group->key % (mpi.max_tag / 2)) +
         lane;
}

void Round::Receive(int rank, void* data, int64_t bytes, int lane) {
  Extent extent(call_, {nullptr, bytes, 1, mpi.BYTE});
  Posted& posted = posted_.emplace_back(Posted{{}, rank});
  call_.Check(mpi.Irecv(data, extent.count, extent.type, WorldRank(rank),
                        Tag(lane), mpi.neighbours, &posted.request));
}

void Round::Send(int rank, const void* data, int64_t bytes, int lane) {
  Extent extent(call_, {nullptr, bytes, 1, mpi.BYTE});
  Posted& posted = posted_.emplace_back(Posted{{}, rank});
  call_.Check(mpi.Isend(data, extent.count, extent.type, WorldRank(rank),
                        Tag(lane), mpi.neighbours, &posted.request));
}

void Round::Wait() {
  for (Posted& posted : posted_) {
    Awaiting awaiting(call_.receiving, posted.rank, 0);
    Status status;
    call_.Check(Complete(posted.request, status));
  }
  posted_.clear();
}

}  // namespace jaxmpi
