#include "entry/operands.h"

#include <sys/mman.h>

#include <vector>

#include "entry/dtypes.h"

namespace jaxmpi {
namespace {

namespace ffi = xla::ffi;

// Kept from call to call, so that a call allocates nothing.
struct Storage {
  std::vector<Array> inputs, outputs;
  std::vector<Envelope> envelopes;
  std::vector<Envelope*> matched;
  // MPI checks the address of an empty array too, and that two differ.
  char no_input, no_output;
};

Array ToArray(ffi::AnyBuffer buffer, char* if_empty) {
  auto shape = buffer.dimensions();
  int64_t row = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) row *= shape[axis];
  int64_t count = shape.size() ? shape[0] * row : 1;
  int64_t width = ffi::ByteWidth(buffer.element_type());
  return {.data = count ? static_cast<char*>(buffer.untyped_data()) : if_empty,
          .count = count,
          .width = width,
          .type = MpiType(static_cast<XLA_FFI_DataType>(buffer.element_type()),
                          width),
          .row = row};
}

Envelope* ToEnvelope(const Call& call, ffi::AnyBuffer buffer) {
  constexpr size_t kFields = sizeof(Envelope) / sizeof(int32_t);
  if (buffer.element_type() != ffi::S32 || buffer.element_count() != kFields) {
    call.Fail("expected an envelope to be %zu integers of 32 bits", kFields);
  }
  return static_cast<Envelope*>(buffer.untyped_data());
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

}  // namespace

void SetOperands(Call& call, ffi::RemainingArgs operands, size_t inputs,
                 ffi::RemainingRets results, size_t outputs) {
  thread_local Storage storage;
  storage.inputs.resize(inputs);
  storage.outputs.resize(outputs);
  storage.envelopes.resize(operands.size() - inputs);
  storage.matched.resize(results.size() - outputs);
  for (size_t i = 0; i < operands.size(); ++i) {
    ffi::AnyBuffer buffer = *operands.get<ffi::AnyBuffer>(i);
    if (i < inputs) {
      storage.inputs[i] = ToArray(buffer, &storage.no_input);
    } else {
      storage.envelopes[i - inputs] = *ToEnvelope(call, buffer);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(i);
    if (i < outputs) {
      const Array& out = storage.outputs[i] =
          ToArray(buffer, &storage.no_output);
      if (out.data != storage.inputs[0].data) AdviseHugePages(out);
    } else {
      storage.matched[i - outputs] = ToEnvelope(call, buffer);
    }
  }
  call.inputs = storage.inputs;
  call.outputs = storage.outputs;
  call.envelopes = storage.envelopes;
  call.matched = storage.matched;
}

}  // namespace jaxmpi
