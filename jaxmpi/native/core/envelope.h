// Checks, numbers and describes the envelopes of point-to-point messages.

#ifndef JAXMPI_CORE_ENVELOPE_H_
#define JAXMPI_CORE_ENVELOPE_H_

#include <cstdint>
#include <string>
#include <unordered_map>

#include "core/call.h"

namespace jaxmpi {

// These fail if a traced peer or tag is out of range.
void CheckOutgoing(const Call& call, const Envelope& to);
void CheckIncoming(const Call& call, const Envelope& from);

// Checks what a receive into `message` returned, and returns what it matched.
Envelope Received(const Call& call, Envelope from, const Array& message,
                  int code, const Status& status);

// Gives a message the name by which both ends will match its derivatives.
//
// The serial counts the differentiated messages with this peer and tag. The
// mark samples the contents: communicators that were split off with the same
// ranks have the same key, as MPI offers no way to tell them apart.
void Number(Envelope& envelope, std::unordered_map<uint64_t, uint32_t>& counts,
            const Array& message);

// As in "peer 1, tag ANY_TAG".
std::string Describe(const Envelope& envelope);

inline bool TagsMatch(int a, int b) {
  return a == b || a == mpi.ANY_TAG || b == mpi.ANY_TAG;
}

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_ENVELOPE_H_
