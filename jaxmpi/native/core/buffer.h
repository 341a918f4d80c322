// Memory in which a message is staged.

#ifndef JAXMPI_CORE_BUFFER_H_
#define JAXMPI_CORE_BUFFER_H_

#include <cstdint>
#include <memory>

namespace jaxmpi {

// It goes back to a small pool, so a steady exchange touches no new pages.
class Buffer {
 public:
  explicit Buffer(int64_t bytes);
  Buffer(Buffer&&) = default;
  ~Buffer();

  char* data() const { return data_.get(); }

 private:
  std::unique_ptr<char[]> data_;
  int64_t capacity_;
};

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_BUFFER_H_
