// isend, irecv and their waits, which operations.h declares.

#ifndef JAXMPI_OPS_NONBLOCKING_H_
#define JAXMPI_OPS_NONBLOCKING_H_

#include <cstdint>

#include "core/call.h"

namespace jaxmpi {

// Waits for the label of a message that has arrived. Labels come in the order
// of their messages, so the requests that were posted before its receive first
// get theirs.
uint64_t LabelInOrder(const Call& call, const Envelope& matched,
                      uint64_t posted_before);

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_NONBLOCKING_H_
