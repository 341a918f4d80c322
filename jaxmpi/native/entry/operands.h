// Turns XLA's buffers into the arrays and envelopes of a call.

#ifndef JAXMPI_ENTRY_OPERANDS_H_
#define JAXMPI_ENTRY_OPERANDS_H_

#include <cstddef>

#include "core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxmpi {

// The operands are `inputs` arrays, then envelopes. The results are `outputs`
// arrays, then envelopes. The call's views hold until this thread's next call.
void SetOperands(Call& call, xla::ffi::RemainingArgs operands, size_t inputs,
                 xla::ffi::RemainingRets results, size_t outputs);

}  // namespace jaxmpi

#endif  // JAXMPI_ENTRY_OPERANDS_H_
