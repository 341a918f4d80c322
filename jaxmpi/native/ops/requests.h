// The non-blocking messages in flight, by id.
//
// Each has a buffer of its own, because XLA reuses an operand as soon as the
// handler returns.

#ifndef JAXMPI_OPS_REQUESTS_H_
#define JAXMPI_OPS_REQUESTS_H_

#include "core/call.h"

namespace jaxmpi {

// Numbers a message that has arrived, after those that matched before it.
void NumberInOrder(const Call& call, Envelope& matched, const Array& message);

// Prints the requests that were never waited for.
void ReportRequests();

// Gives them up. MPI may still hold their buffers, so those stay.
void AbandonRequests();

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_REQUESTS_H_
