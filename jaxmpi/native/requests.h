// The non-blocking messages in flight, by slot.
//
// Each has a buffer of its own, because XLA reuses an operand as soon as the
// handler returns.

#ifndef JAXMPI_REQUESTS_H_
#define JAXMPI_REQUESTS_H_

#include "call.h"

namespace jaxmpi {

// Numbers the message in `call.out`, after those that matched before it.
void NumberInOrder(const Call& call, Envelope& matched);

// Prints the requests that were never waited for.
void ReportRequests();

// Gives them up. MPI may still hold their buffers, so those stay.
void AbandonRequests();

}  // namespace jaxmpi

#endif  // JAXMPI_REQUESTS_H_
