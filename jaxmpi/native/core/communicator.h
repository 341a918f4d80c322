// The communicators in use, by id.
//
// A compiled program holds an id and never a handle, which can be a pointer
// into another process, or be reused by MPI. An id is reused only if nothing
// can refer to it: see _runtime/communicators.py.

#ifndef JAXMPI_CORE_COMMUNICATOR_H_
#define JAXMPI_CORE_COMMUNICATOR_H_

#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "mpi/api.h"

namespace jaxmpi {

struct Request;

struct Communicator {
  Handle handle;
  int rank;
  int size;
  uint64_t key;  // The same on all of its ranks.
  std::vector<int> world_ranks;
  // How many differentiated messages have gone by, for each peer and tag.
  std::unordered_map<uint64_t, uint32_t> sent{}, received{};
  std::vector<Request*> unnumbered{};  // Differentiated irecvs, in order.
  // The peers and tags of the open spans. See Span in _ops/requests.py.
  std::vector<std::pair<int, int>> spans{};
};

// Null once the communicator has been freed.
Communicator* FindCommunicator(int64_t id);

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_COMMUNICATOR_H_
