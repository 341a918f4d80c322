// The non-blocking messages in flight, by id.
//
// Each has a buffer of its own, because XLA reuses an operand as soon as the
// handler returns.

#ifndef JAXMPI_OPS_REQUESTS_H_
#define JAXMPI_OPS_REQUESTS_H_

#include <cstdint>
#include <vector>

#include "core/call.h"
#include "core/transfer.h"

namespace jaxmpi {

uint64_t RequestsPosted();

// Waits for the label of a message that has arrived. Labels come in the order
// of their messages, so the requests that were posted before its receive first
// get theirs.
uint64_t LabelInOrder(const Call& call, const Envelope& matched,
                      uint64_t posted_before);

bool HasRequests(const Communicator& comm);

// Adds the long messages that are not complete.
void ListRequests(std::vector<Transfer>& transfers);

// Prints the requests that were never waited for, and returns whether any was.
bool ReportRequests();

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_REQUESTS_H_
