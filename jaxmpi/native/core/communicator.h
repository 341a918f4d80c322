// The communicators in use, by id.
//
// A compiled program holds an id and never a handle, which can be a pointer
// into another process, or be reused by MPI. An id is reused only if nothing
// can refer to it: see _runtime/communicators.py.

#ifndef JAXMPI_CORE_COMMUNICATOR_H_
#define JAXMPI_CORE_COMMUNICATOR_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "mpi/api.h"

namespace jaxmpi {

struct Ledger;

// What the ranks of a communicator call it, and who they are. It never changes.
struct Group {
  uint64_t key;  // The same on all of its ranks.
  bool unique;   // Whether no other communicator can have this key.
  int rank;
  std::vector<int> world_ranks;
  std::string name;

  int size() const { return world_ranks.size(); }
  // As in "rank 1", or "rank 1 (5 in COMM_WORLD)".
  std::string Describe(int member) const;
};

struct Communicator {
  Handle handle;
  int rank;
  int size;
  bool is_default;  // Then every call on it is one of ours.
  std::shared_ptr<const Group> group;
  std::shared_ptr<Ledger> ledger;
  std::atomic<bool> freed = false;
};

void SetCommunicator(int64_t id, std::shared_ptr<Communicator> comm);

// Null if there is none. The result holds until this thread's next search.
const std::shared_ptr<Communicator>& FindCommunicator(int64_t id);

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_COMMUNICATOR_H_
