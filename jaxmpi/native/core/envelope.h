// Checks and describes the envelopes of point-to-point messages.

#ifndef JAXMPI_CORE_ENVELOPE_H_
#define JAXMPI_CORE_ENVELOPE_H_

#include <cstdint>
#include <string>

#include "core/call.h"

namespace jaxmpi {

// These fail if a traced peer or tag is out of range.
void CheckOutgoing(const Call& call, const Envelope& to);
void CheckIncoming(const Call& call, const Envelope& from);

// A differentiated message has an id from its sender, by which both ends match
// its derivatives. Any other has 0.
inline uint64_t IdOf(const Envelope& envelope) {
  return uint64_t{static_cast<uint32_t>(envelope.id_high)} << 32 |
         static_cast<uint32_t>(envelope.id_low);
}

inline void SetId(Envelope& envelope, uint64_t id) {
  envelope.id_low = id;
  envelope.id_high = id >> 32;
}

// As in "peer 1, tag ANY_TAG".
std::string Describe(int peer, int tag);

inline bool TagsMatch(int a, int b) {
  return a == b || a == mpi.ANY_TAG || b == mpi.ANY_TAG;
}

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_ENVELOPE_H_
