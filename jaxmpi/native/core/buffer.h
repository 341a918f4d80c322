// Memory in which a message is staged.

#ifndef JAXMPI_CORE_BUFFER_H_
#define JAXMPI_CORE_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <memory>

namespace jaxmpi {

// It goes back to a small pool, so a steady exchange touches no new pages.
// A few bytes are held in the object itself, so a move may change `data`.
class Buffer {
 public:
  explicit Buffer(int64_t bytes);
  Buffer(Buffer&&) = default;
  ~Buffer();

  char* data() const { return data_ ? data_.get() : few_; }

 private:
  std::unique_ptr<char[]> data_;
  int64_t capacity_;
  alignas(std::max_align_t) mutable char few_[64];
};

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_BUFFER_H_
