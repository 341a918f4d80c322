// Letters between the checks of different ranks. None ever blocks a call.

#ifndef JAXMPI_SHADOW_MAIL_H_
#define JAXMPI_SHADOW_MAIL_H_

#include <cstring>
#include <optional>
#include <type_traits>
#include <vector>

#include "shadow/traffic.h"

namespace jaxmpi {

// Values and vectors of them, which are taken in the order that they were put.
class Letter {
 public:
  template <typename T>
  Letter& Put(const T& value) {
    return Append(&value, 1);
  }

  template <typename T>
  Letter& Put(const std::vector<T>& values) {
    return Put(values.size()).Append(values.data(), values.size());
  }

  template <typename T>
  T Take() {
    T value;
    Extract(&value, 1);
    return value;
  }

  template <typename T>
  std::vector<T> TakeVector() {
    std::vector<T> values(Take<size_t>());
    Extract(values.data(), values.size());
    return values;
  }

  // To a rank of COMM_WORLD. Those with one tag arrive in order.
  void Send(int dest, ShadowTag tag) const;

  // The next one that has come with this tag, if any.
  static std::optional<Letter> Receive(ShadowTag tag);

  int source() const { return source_; }

 private:
  template <typename T>
  Letter& Append(const T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    size_t end = bytes_.size();
    bytes_.resize(end + count * sizeof(T));
    if (count) std::memcpy(&bytes_[end], values, count * sizeof(T));
    return *this;
  }

  template <typename T>
  void Extract(T* values, size_t count) {
    if (count) std::memcpy(values, &bytes_[taken_], count * sizeof(T));
    taken_ += count * sizeof(T);
  }

  std::vector<char> bytes_;
  size_t taken_ = 0;
  int source_ = 0;
};

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_MAIL_H_
