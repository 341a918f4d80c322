// Turns XLA's buffers into the arrays and envelopes of a call.

#ifndef JAXMPI_ENTRY_OPERANDS_H_
#define JAXMPI_ENTRY_OPERANDS_H_

#include "core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxmpi {

// The operands and the results are each arrays, then envelopes, then the extras
// that the form names. The call's views hold until this thread's next call.
void SetOperands(Call& call, const Form& form, xla::ffi::RemainingArgs operands,
                 xla::ffi::RemainingRets results);

}  // namespace jaxmpi

#endif  // JAXMPI_ENTRY_OPERANDS_H_
