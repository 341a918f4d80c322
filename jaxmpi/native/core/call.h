// One call of an operation: its operands, and how it fails.

#ifndef JAXMPI_CORE_CALL_H_
#define JAXMPI_CORE_CALL_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <string>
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

// Lets a handler work in place, whether or not XLA gave it one buffer for both.
inline void FillResult(const Array& in, const Array& out) {
  if (in.data != out.data) std::copy_n(in.data, in.bytes(), out.data);
}

// What the ranks of a call must agree on. The core only carries it.
struct Signature {
  uint64_t digest = 0;
  std::string_view text{};
};

struct Label {
  std::string_view name{};    // The user's function.
  std::string_view source{};  // The user's file and line, with diagnostics on.
};

// The other end of a message that a call waits for.
struct alignas(8) Peer {
  static constexpr int32_t kNone = INT32_MIN;      // As a rank.
  static constexpr int32_t kOnShadow = INT32_MIN;  // As a tag.

  int32_t rank = kNone;
  int32_t tag = 0;
};

// An empty one stands for work of our own, for which no call is waiting.
struct Call {
  enum Kind {
    kMessage,
    kCollective,  // A rank may leave it before all have entered.
    kSymmetric,   // A collective that needs all ranks.
    kFinalize,
  };

  Label label{};
  Signature signature{};
  Role role = Role::kPrimal;
  Kind kind = kMessage;
  bool foreign = false;  // It is mpi4py's.
  Communicator* comm = nullptr;
  int64_t number = 0;  // Of a collective, from 1, on its communicator.
  // The low bits of the number of the collective whose derivative this is.
  uint32_t origin = 0;
  uint32_t* number_result = nullptr;  // Where the same of its own go, or null.
  // In a backward pass: the size of each leaf in a row, whether each is more
  // than a symbolic zero, and where to say that of the result.
  std::span<const int64_t> leaves{};
  const bool* live = nullptr;
  bool* heard = nullptr;
  // An input shares its data with an output if the call is in place.
  std::span<const Array> inputs{}, outputs{};
  std::span<const Envelope> envelopes{};
  std::span<Envelope* const> matched{};  // The envelopes that it returns.
  // A handler sets these while it waits, for the watchdog.
  mutable std::atomic<Peer> sending{}, receiving{};

  // Most operations have one of each.
  const Array& in() const { return inputs.front(); }
  const Array& out() const { return outputs.front(); }

  bool collective() const { return kind == kCollective || kind == kSymmetric; }

  Handle handle() const {
    if (comm->freed) FailAsFreed();
    return comm->handle;
  }

  // Prints the operation, the rank and the message.
  void Report(const char* format, ...) const
      __attribute__((format(printf, 2, 3)));

  // Reports the cause, and ends the job. An error returned to XLA is lost if
  // nothing reads the result, and leaves the peers waiting if it is raised.
  [[noreturn]] void Fail(const char* format, ...) const
      __attribute__((format(printf, 2, 3)));

  [[noreturn]] void FailAsFreed() const;

  // Fails unless `code`, from an MPI function, means success.
  void Check(int code) const {
    if (code != 0) FailInMpi(code);
  }

 private:
  [[noreturn]] void FailInMpi(int code) const;
};

// Shows the watchdog what a call waits for, until the end of the scope.
class Awaiting {
 public:
  Awaiting(std::atomic<Peer>& slot, int rank, int tag) : slot_(slot) {
    slot_.store({rank, tag}, std::memory_order_relaxed);
  }
  Awaiting(const Awaiting&) = delete;
  ~Awaiting() { End(); }

  void End() { slot_.store({}, std::memory_order_relaxed); }

 private:
  std::atomic<Peer>& slot_;
};

// Ends every rank, with a status that is not zero.
[[noreturn]] void EndJob();
bool JobIsEnding();

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_CALL_H_
