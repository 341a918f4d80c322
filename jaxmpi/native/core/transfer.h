// A long message that is posted and not complete.
//
// On a slow network it can take minutes, with both ends waiting. So the search
// for a deadlock must know of it.

#ifndef JAXMPI_CORE_TRANSFER_H_
#define JAXMPI_CORE_TRANSFER_H_

#include <compare>
#include <cstdint>

#include "core/communicator.h"

namespace jaxmpi {

// Anything shorter arrives well before a wait is suspected.
inline constexpr int64_t kLongTransferBytes = 64 << 10;

struct Transfer {
  Transfer() = default;
  Transfer(const Group& group, int rank, int tag, bool incoming)
      : key(group.key),
        peer(rank < 0 ? rank : group.world_ranks[rank]),
        tag(tag),
        incoming(incoming) {}

  auto operator<=>(const Transfer&) const = default;

  uint64_t key = 0;  // The communicator's.
  int32_t peer = 0;  // A rank of COMM_WORLD, or ANY_SOURCE.
  int32_t tag = 0;
  int64_t incoming = false;
};

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_TRANSFER_H_
