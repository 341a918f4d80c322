#include "entry/operands.h"

#include <vector>

#include "core/huge_pages.h"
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

template <ffi::DataType dtype>
auto* ToExtra(const Call& call, ffi::AnyBuffer buffer, size_t count = 1) {
  if (buffer.element_type() != dtype || buffer.element_count() != count) {
    call.Fail("expected a collective's number, or a flag for each leaf");
  }
  return static_cast<ffi::NativeType<dtype>*>(buffer.untyped_data());
}

}  // namespace

void SetOperands(Call& call, const Form& form, ffi::RemainingArgs operands,
                 ffi::RemainingRets results) {
  bool marked = !call.leaves.empty();
  size_t inputs = form.inputs, given = operands.size() - form.follows - marked;
  size_t outputs = form.outputs,
         returned = results.size() - form.numbered - marked;
  thread_local Storage storage;
  storage.inputs.resize(inputs);
  storage.outputs.resize(outputs);
  storage.envelopes.resize(given - inputs);
  storage.matched.resize(returned - outputs);
  for (size_t i = 0; i < given; ++i) {
    ffi::AnyBuffer buffer = *operands.get<ffi::AnyBuffer>(i);
    if (i < inputs) {
      storage.inputs[i] = ToArray(buffer, &storage.no_input);
    } else {
      storage.envelopes[i - inputs] = *ToEnvelope(call, buffer);
    }
  }
  for (size_t i = 0; i < returned; ++i) {
    ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(i);
    if (i < outputs) {
      Array& out = storage.outputs[i] = ToArray(buffer, &storage.no_output);
      if (Array& in = storage.inputs[i]; out.data == in.data) {
        in.row = out.row = out.count;  // One row, which has the user's shape.
      } else {
        PrepareHugePages(out);
      }
    } else {
      storage.matched[i - outputs] = ToEnvelope(call, buffer);
    }
  }
  call.inputs = storage.inputs;
  call.outputs = storage.outputs;
  call.envelopes = storage.envelopes;
  call.matched = storage.matched;
  auto operand = [&] { return *operands.get<ffi::AnyBuffer>(given++); };
  auto result = [&] { return **results.get<ffi::AnyBuffer>(returned++); };
  if (form.follows) call.origin = *ToExtra<ffi::U32>(call, operand());
  if (form.numbered) call.number_result = ToExtra<ffi::U32>(call, result());
  if (marked) {
    call.live = ToExtra<ffi::PRED>(call, operand(), call.leaves.size());
    call.heard = ToExtra<ffi::PRED>(call, result(), call.leaves.size());
  }
}

}  // namespace jaxmpi
