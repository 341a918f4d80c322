// Messages that were sent and never received.

#ifndef JAXMPI_CHECKS_LEFTOVERS_H_
#define JAXMPI_CHECKS_LEFTOVERS_H_

#include <atomic>
#include <cstdint>

#include "core/communicator.h"

namespace jaxmpi {

// How many messages this rank has sent on the default communicator, less those
// that it has received there.
inline std::atomic<int64_t> default_balance = 0;

// Whether it has sent one on another.
inline std::atomic<bool> sent_elsewhere = false;

// Looks for a message on a communicator on which no more will be received.
void NoteUnreceived(const Communicator& comm);

// Reports one that it found, and returns whether there was one. A message on
// another communicator than the default one may be mpi4py's, and counts only if
// `elsewhere_too`.
bool ReportUnreceived(bool elsewhere_too);

// The same, for a derivative.
bool ReportUnclaimed();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_LEFTOVERS_H_
