// The calls that this rank's threads are running, and its last few.

#ifndef JAXMPI_CHECKS_RUNNING_H_
#define JAXMPI_CHECKS_RUNNING_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "core/call.h"

namespace jaxmpi {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct ThreadState;

// Shows a call to the watchdog while it runs. This takes no lock and reads no
// clock: the watchdog times a call by finding it there again.
class Watched {
 public:
  explicit Watched(const Call& call);
  Watched(const Watched&) = delete;
  ~Watched();

 private:
  ThreadState& state_;
  const Call* call_;
  const Call* outer_;  // mpi4py may call back into Python.
};

// What the watchdog knows of a running call.
struct Running {
  int thread = 0;       // Linux's id.
  uint64_t serial = 0;  // Differs for each call that it has found.
  Seconds waited{};
  bool announced = false;
};

// Each call is kept from returning while `visit` has it.
void ForEachCall(const std::function<void(const Call&, Running&)>& visit);

// As in "peer 1, tag 4", or "all ranks".
std::string DescribeWait(const Call& call);

// Adds a call that has run to the last few. `handler` is a string literal.
void NoteCall(const char* handler, const Call& call);

// A line for each of those.
std::string DescribeLastCalls();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_RUNNING_H_
