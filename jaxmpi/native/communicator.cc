#include "communicator.h"

#include <memory>
#include <mutex>

namespace jaxmpi {
namespace {

std::mutex mutex;
// Never destroyed: XLA's threads can outlive static destructors.
auto& slots = *new std::vector<std::unique_ptr<Communicator>>;

}  // namespace

Communicator* FindCommunicator(int64_t slot) {
  std::lock_guard lock(mutex);
  return static_cast<size_t>(slot) < slots.size() ? slots[slot].get() : nullptr;
}

JAXMPI_EXPORT void jaxmpi_add_communicator(int64_t slot, uintptr_t handle,
                                           int rank, int size, uint64_t key,
                                           const int* world_ranks) {
  std::lock_guard lock(mutex);
  if (static_cast<size_t>(slot) >= slots.size()) slots.resize(slot + 1);
  slots[slot].reset(new Communicator{
      {handle}, rank, size, key, {world_ranks, world_ranks + size}});
}

JAXMPI_EXPORT void jaxmpi_remove_communicator(int64_t slot) {
  std::lock_guard lock(mutex);
  slots[slot].reset();
}

}  // namespace jaxmpi
