// One call of an operation: its operands, and how it fails.

#ifndef JAXMPI_CALL_H_
#define JAXMPI_CALL_H_

#include <cstdint>
#include <string_view>

#include "communicator.h"
#include "mpi_api.h"

namespace jaxmpi {

struct Array {
  char* data;
  int64_t count;
  int64_t width;  // Bytes in an element.
  Handle type;
  int64_t row = 0;  // Elements in a row.

  int64_t bytes() const { return count * width; }
};

// Says which point-to-point message is meant. _envelope.py makes them.
struct Envelope {
  int32_t peer;
  int32_t tag;
  int32_t serial;  // See Number() in messages.h.
  int32_t mark;
  int32_t slot;  // In status.cc, or for a ticket in requests.cc, or 0.
};

// As Role in _site.py.
enum class Role : int64_t { kPrimal, kTangent, kBackward, kReplay };

// From _label.py. With diagnostics off, it holds only the name.
struct Label {
  std::string_view text;

  std::string_view name() const { return Part(0); }    // The user's function.
  std::string_view source() const { return Part(1); }  // The user's line.
  std::string_view signature() const { return Part(2); }  // Of a collective.

 private:
  std::string_view Part(int index) const;
};

struct Call {
  Label label;
  Role role;
  Communicator* comm;
  const int64_t* fields;  // Those of the Operation in Python, in order.
  Array in, out;          // They share their data if the call is in place.
  const Envelope* envelopes[2];
  Envelope* matched;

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

// Stands for work that no call of the user's is waiting for.
inline Call Errand(std::string_view label) {
  Call call{};
  call.label = {label};
  return call;
}

// Ends every rank, with a status that is not zero.
[[noreturn]] void EndJob();

using Operation = void (*)(const Call&);

// Runs an operation. Every call that can block passes through here.
void Run(Operation operation, const Call& call);

}  // namespace jaxmpi

#endif  // JAXMPI_CALL_H_
