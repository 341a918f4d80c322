// Joins the leaves of a pytree into rows, and splits them again.
//
// XLA would compile a kernel for each leaf, which takes seconds for a model.

#include <cstdint>
#include <cstring>

#include "mpi/api.h"
#include "xla/ffi/api/ffi.h"

namespace jaxmpi {
namespace {

namespace ffi = xla::ffi;

// Calls copy(in the whole, in a leaf, bytes) on each row of each leaf.
void ForEachPiece(const ffi::AnyBuffer& whole, size_t leaves, auto leaf,
                  auto copy) {
  int64_t stride =
      whole.dimensions().back() * ffi::ByteWidth(whole.element_type());
  if (whole.size_bytes() == 0) return;
  int64_t rows = whole.size_bytes() / stride;
  char* column = static_cast<char*>(whole.untyped_data());
  for (size_t i = 0; i < leaves; ++i) {
    ffi::AnyBuffer array = leaf(i);
    char* data = static_cast<char*>(array.untyped_data());
    int64_t bytes = array.size_bytes() / rows;
    for (int64_t row = 0; row < rows && bytes; ++row) {
      copy(column + row * stride, data + row * bytes, bytes);
    }
    column += bytes;
  }
}

ffi::Error Join(ffi::RemainingArgs leaves, ffi::Result<ffi::AnyBuffer> whole) {
  ForEachPiece(
      *whole, leaves.size(),
      [&](size_t i) { return *leaves.get<ffi::AnyBuffer>(i); },
      [](char* to, char* from, int64_t bytes) {
        std::memcpy(to, from, bytes);
      });
  return ffi::Error::Success();
}

ffi::Error Split(ffi::AnyBuffer whole, ffi::RemainingRets leaves) {
  ForEachPiece(
      whole, leaves.size(),
      [&](size_t i) { return **leaves.get<ffi::AnyBuffer>(i); },
      [](char* from, char* to, int64_t bytes) {
        std::memcpy(to, from, bytes);
      });
  return ffi::Error::Success();
}

}  // namespace

JAXMPI_EXPORT XLA_FFI_Error* jaxmpi_join(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind().RemainingArgs().Ret<ffi::AnyBuffer>().To(Join).release();
  return handler->Call(frame);
}

JAXMPI_EXPORT XLA_FFI_Error* jaxmpi_split(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Arg<ffi::AnyBuffer>()
                                   .RemainingRets()
                                   .To(Split)
                                   .release();
  return handler->Call(frame);
}

}  // namespace jaxmpi
