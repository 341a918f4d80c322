// XLA's way in: an FFI handler for each operation.

#ifndef JAXMPI_ENTRY_HANDLERS_H_
#define JAXMPI_ENTRY_HANDLERS_H_

#include <string_view>

#include "xla/ffi/api/c_api.h"

namespace jaxmpi {

// A call's operands begin with these many tokens, and so do its results.
inline constexpr int kOperandTokens = 2, kResultTokens = 1;

XLA_FFI_Handler* FindHandler(std::string_view name);

// Ends the job, as a handler could not decode its operands or attributes.
[[noreturn]] void RefuseFrame(const char* cause);

}  // namespace jaxmpi

#endif  // JAXMPI_ENTRY_HANDLERS_H_
