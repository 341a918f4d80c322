#include "core/buffer.h"

#include <mutex>
#include <utility>
#include <vector>

namespace jaxmpi {
namespace {

constexpr size_t kSpareBuffers = 16;
constexpr int64_t kSpareBufferBytes = 64 << 20;

std::mutex mutex;
// The latest comes last.
auto& spare = *new std::vector<std::pair<int64_t, std::unique_ptr<char[]>>>;

}  // namespace

Buffer::Buffer(int64_t bytes) : capacity_(bytes) {
  std::lock_guard lock(mutex);
  for (size_t i = spare.size(); i-- > 0;) {
    if (bytes <= spare[i].first && spare[i].first <= 2 * bytes) {
      capacity_ = spare[i].first;
      data_ = std::move(spare[i].second);
      spare.erase(spare.begin() + i);
      return;
    }
  }
  data_.reset(new char[bytes]);
}

Buffer::~Buffer() {
  if (!data_ || capacity_ > kSpareBufferBytes) return;
  std::lock_guard lock(mutex);
  if (spare.size() == kSpareBuffers) spare.erase(spare.begin());
  spare.emplace_back(capacity_, std::move(data_));
}

}  // namespace jaxmpi
