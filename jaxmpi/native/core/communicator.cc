#include "core/communicator.h"

#include <memory>
#include <mutex>

namespace jaxmpi {
namespace {

std::mutex mutex;
// Never destroyed: XLA's threads can outlive static destructors.
auto& by_id = *new std::vector<std::unique_ptr<Communicator>>;

}  // namespace

Communicator* FindCommunicator(int64_t id) {
  std::lock_guard lock(mutex);
  return static_cast<size_t>(id) < by_id.size() ? by_id[id].get() : nullptr;
}

JAXMPI_EXPORT void jaxmpi_add_communicator(int64_t id, uintptr_t handle,
                                           int rank, int size, uint64_t key,
                                           const int* world_ranks) {
  std::lock_guard lock(mutex);
  if (static_cast<size_t>(id) >= by_id.size()) by_id.resize(id + 1);
  by_id[id].reset(new Communicator{
      {handle}, rank, size, key, {world_ranks, world_ranks + size}});
}

JAXMPI_EXPORT void jaxmpi_remove_communicator(int64_t id) {
  std::lock_guard lock(mutex);
  by_id[id].reset();
}

}  // namespace jaxmpi
