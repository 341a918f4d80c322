// The thread that runs the checks between ranks. It ends the job at a fault, or
// when a call exceeds JAXMPI_TIMEOUT, or outlasts Ctrl-C.

#ifndef JAXMPI_CHECKS_WATCHDOG_H_
#define JAXMPI_CHECKS_WATCHDOG_H_

#include <atomic>

#include "checks/stalls.h"

// After this long a call says that it is still waiting. Tests lower it.
JAXMPI_EXPORT std::atomic<double> jaxmpi_notice_seconds;

namespace jaxmpi {

// A call may wait for `seconds`, or for ever if that is 0.
void StartWatchdog(double seconds, RequestLister lister);
void StopWatchdog();

// Does the work of the stopped watchdog on this thread, if it is due.
void StandInForWatchdog();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_WATCHDOG_H_
