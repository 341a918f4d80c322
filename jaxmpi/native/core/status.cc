#include "core/status.h"

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace jaxmpi {
namespace {

std::mutex mutex;
auto& addresses = *new std::unordered_map<int32_t, void*>;

}  // namespace

void FillStatus(int32_t id, const Status& status) {
  if (id == 0) return;
  std::lock_guard lock(mutex);
  if (auto found = addresses.find(id); found != addresses.end()) {
    std::memcpy(found->second, &status, mpi.status_bytes);
  }
}

// A null address forgets the id.
JAXMPI_EXPORT void jaxmpi_set_status(int32_t id, void* address) {
  std::lock_guard lock(mutex);
  if (address) {
    addresses[id] = address;
  } else {
    addresses.erase(id);
  }
}

}  // namespace jaxmpi
