// A thread that ends the job when a call waits too long, or outlasts Ctrl-C.

#ifndef JAXMPI_CHECKS_WATCHDOG_H_
#define JAXMPI_CHECKS_WATCHDOG_H_

#include "core/call.h"

namespace jaxmpi {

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
};

// A call may wait for `seconds`, or for ever if that is 0.
void StartWatchdog(double seconds);
void StopWatchdog();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_WATCHDOG_H_
