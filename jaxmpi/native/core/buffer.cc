#include "core/buffer.h"

#include <mutex>
#include <utility>
#include <vector>

namespace jaxmpi {
namespace {

constexpr size_t kSpareBuffers = 16;
constexpr int64_t kSpareBytes = 128 << 20;  // In all.

std::mutex mutex;
// The latest comes last.
auto& spare = *new std::vector<std::pair<int64_t, std::unique_ptr<char[]>>>;
int64_t spare_bytes = 0;

}  // namespace

Buffer::Buffer(int64_t bytes) : capacity_(bytes) {
  if (bytes <= std::ssize(few_)) return;
  std::lock_guard lock(mutex);
  for (size_t i = spare.size(); i-- > 0;) {
    if (bytes <= spare[i].first && spare[i].first <= 2 * bytes) {
      capacity_ = spare[i].first;
      data_ = std::move(spare[i].second);
      spare_bytes -= capacity_;
      spare.erase(spare.begin() + i);
      return;
    }
  }
  data_.reset(new char[bytes]);
}

Buffer::~Buffer() {
  if (!data_ || capacity_ > kSpareBytes) return;
  std::lock_guard lock(mutex);
  spare.emplace_back(capacity_, std::move(data_));
  spare_bytes += capacity_;
  while (spare.size() > kSpareBuffers || spare_bytes > kSpareBytes) {
    spare_bytes -= spare.front().first;
    spare.erase(spare.begin());
  }
}

}  // namespace jaxmpi
