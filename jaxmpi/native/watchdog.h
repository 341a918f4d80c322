// A thread that ends the job when a call waits too long, or outlasts Ctrl-C.

#ifndef JAXMPI_WATCHDOG_H_
#define JAXMPI_WATCHDOG_H_

#include "call.h"

namespace jaxmpi {

struct Seat;

// Shows a call to the watchdog while it runs. This takes no lock and reads no
// clock: the watchdog times a call by finding it there again.
class Watched {
 public:
  explicit Watched(const Call& call);
  Watched(const Watched&) = delete;
  ~Watched();

 private:
  Seat& seat_;
};

void StopWatchdog();

}  // namespace jaxmpi

#endif  // JAXMPI_WATCHDOG_H_
