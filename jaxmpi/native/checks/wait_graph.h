// Finds the waits that can never end, from what stalled ranks say of
// themselves. All ranks here are those of COMM_WORLD.

#ifndef JAXMPI_CHECKS_WAIT_GRAPH_H_
#define JAXMPI_CHECKS_WAIT_GRAPH_H_

#include <cstdint>
#include <map>
#include <vector>

#include "checks/ledger.h"
#include "core/transfer.h"

namespace jaxmpi {

struct Wait {
  enum Kind : int32_t { kOneRank, kAnyRank, kCollective, kSymmetric };

  Kind kind;
  int32_t peer = 0;        // For kOneRank.
  uint64_t key = 0;        // For the rest: the communicator's.
  int64_t number = 0;      // Of a collective.
  int64_t unique = false;  // As in its Group.

  auto operator<=>(const Wait&) const = default;
};

struct Stall {
  bool idle = false;  // It does nothing more until one of its waits ends.
  bool finished = false;
  std::vector<Wait> waits;
  std::vector<Transfer> transfers;
  std::vector<Entered> entered;
};

// Of the communicators that the waits name, by key.
using Members = std::map<uint64_t, std::vector<int>>;

struct Doomed {
  int rank, waits_for;
};

// The ranks with a wait that can never end. Any rank that is not in `all`,
// or is not idle, may yet do anything.
std::vector<Doomed> FindDoomed(const std::map<int, const Stall*>& all,
                               const Members& members);

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_WAIT_GRAPH_H_
