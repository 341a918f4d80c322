// XLA's way in: one FFI handler for each operation, all of one signature.

#include <sys/mman.h>

#include <string_view>

#include "operations.h"
#include "xla/ffi/api/ffi.h"

namespace jaxmpi {
namespace {

namespace ffi = xla::ffi;

// Types that MPI lacks travel as unsigned integers of their width. Python
// widens them before any arithmetic.
Handle Datatype(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::S8: return mpi.INT8_T;
    case ffi::S16: return mpi.INT16_T;
    case ffi::S32: return mpi.INT32_T;
    case ffi::S64: return mpi.INT64_T;
    case ffi::U32: return mpi.UINT32_T;
    case ffi::U64: return mpi.UINT64_T;
    case ffi::F32: return mpi.FLOAT;
    case ffi::F64: return mpi.DOUBLE;
    case ffi::C64: return mpi.C_FLOAT_COMPLEX;
    case ffi::C128: return mpi.C_DOUBLE_COMPLEX;
    default: return ffi::ByteWidth(dtype) == 2 ? mpi.UINT16_T : mpi.UINT8_T;
  }
}

// MPI checks the address of an empty array too, and `unused` gives it one.
Array ToArray(const ffi::AnyBuffer& buffer, char* unused) {
  int64_t count = buffer.element_count();
  auto shape = buffer.dimensions();
  int64_t row = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) row *= shape[axis];
  return {count ? static_cast<char*>(buffer.untyped_data()) : unused, count,
          static_cast<int64_t>(ffi::ByteWidth(buffer.element_type())),
          Datatype(buffer.element_type()), row};
}

// XLA maps a large result afresh, and MPI would fault it in 4 KiB at a time.
// NumPy gives the same advice for its own arrays.
void AdviseHugePages([[maybe_unused]] const Array& array) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  auto start = reinterpret_cast<uintptr_t>(array.data);
  uintptr_t first = (start + kHugePage - 1) & -kHugePage;
  uintptr_t end = (start + array.bytes()) & -kHugePage;
  if (first < end) {
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
#endif
}

struct Adapter {
  Operation operation;

  // `spec` is the communicator's slot, the role, and the operation's fields.
  ffi::Error operator()(ffi::Token, ffi::Token, ffi::AnyBuffer in,
                        ffi::RemainingArgs envelopes, ffi::Result<ffi::Token>,
                        ffi::Result<ffi::AnyBuffer> out,
                        ffi::RemainingRets matched, std::string_view label,
                        ffi::Span<const int64_t> spec) const {
    char unused[2] = {};
    Call call{{label},
              static_cast<Role>(spec[1]),
              FindCommunicator(spec[0]),
              spec.begin() + 2,
              ToArray(in, &unused[0]),
              ToArray(*out, &unused[1]),
              {},
              nullptr};
    for (size_t i = 0; i < envelopes.size(); ++i) {
      call.envelopes[i] = static_cast<const Envelope*>(
          envelopes.get<ffi::AnyBuffer>(i)->untyped_data());
    }
    if (!matched.empty()) {
      call.matched = static_cast<Envelope*>(
          (*matched.get<ffi::AnyBuffer>(0))->untyped_data());
    }
    if (call.out.data != call.in.data) AdviseHugePages(call.out);
    Run(operation, call);
    return ffi::Error::Success();
  }
};

const ffi::Ffi* Bind(Operation operation) {
  return ffi::Ffi::Bind()
      .Arg<ffi::Token>()  // The ordered effect's.
      .Arg<ffi::Token>()  // The user's.
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Ret<ffi::Token>()
      .Ret<ffi::AnyBuffer>()
      .RemainingRets()
      .Attr<std::string_view>("label")
      .Attr<ffi::Span<const int64_t>>("spec")
      .To(Adapter{operation})
      .release();
}

template <Operation operation>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = Bind(operation);
  return handler->Call(frame);
}

}  // namespace

JAXMPI_EXPORT void jaxmpi_each_handler(void (*visit)(const char*,
                                                     XLA_FFI_Handler*)) {
#define X(name) visit(#name, Handler<name>);
  JAXMPI_OPERATIONS(X)
#undef X
}

}  // namespace jaxmpi
