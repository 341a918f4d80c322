#include "status.h"

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace jaxmpi {
namespace {

std::mutex mutex;
auto& addresses = *new std::unordered_map<int32_t, void*>;

}  // namespace

void FillStatus(int32_t slot, const Status& status) {
  if (slot == 0) return;
  std::lock_guard lock(mutex);
  if (auto found = addresses.find(slot); found != addresses.end()) {
    std::memcpy(found->second, &status, mpi.status_bytes);
  }
}

// A null address clears the slot.
JAXMPI_EXPORT void jaxmpi_set_status(int32_t slot, void* address) {
  std::lock_guard lock(mutex);
  if (address) {
    addresses[slot] = address;
  } else {
    addresses.erase(slot);
  }
}

}  // namespace jaxmpi
