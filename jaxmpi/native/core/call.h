// One call of an operation: its operands, and how it fails.

#ifndef JAXMPI_CORE_CALL_H_
#define JAXMPI_CORE_CALL_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "core/communicator.h"
#include "core/wire.h"
#include "mpi/api.h"

namespace jaxmpi {

struct Array {
  char* data;
  int64_t count;
  int64_t width;  // Bytes in an element.
  Handle type;
  int64_t row = 0;  // Elements in a row.

  int64_t bytes() const { return count * width; }
};

// With diagnostics off, a label holds only the name.
struct Label {
  std::string_view name{};       // The user's function.
  std::string_view source{};     // The user's file and line.
  std::string_view signature{};  // For the checks. The core only carries it.
};

// An empty one stands for work of our own, for which no call is waiting.
struct Call {
  Label label{};
  Role role = Role::kPrimal;
  Communicator* comm = nullptr;
  // An input shares its data with an output if the call is in place.
  std::span<const Array> inputs{}, outputs{};
  std::span<const Envelope> envelopes{};
  std::span<Envelope* const> matched{};  // The envelopes that it returns.

  // Most operations have one of each.
  const Array& in() const { return inputs.front(); }
  const Array& out() const { return outputs.front(); }

  // Prints the operation, the rank and the message.
  void Report(const char* format, ...) const
      __attribute__((format(printf, 2, 3)));

  // Reports the cause, and ends the job. An error returned to XLA is lost if
  // nothing reads the result, and leaves the peers waiting if it is raised.
  [[noreturn]] void Fail(const char* format, ...) const
      __attribute__((format(printf, 2, 3)));

  // Fails unless `code`, from an MPI function, means success.
  void Check(int code) const {
    if (code != 0) FailInMpi(code);
  }

 private:
  [[noreturn]] void FailInMpi(int code) const;
};

// Ends every rank, with a status that is not zero.
[[noreturn]] void EndJob();

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_CALL_H_
