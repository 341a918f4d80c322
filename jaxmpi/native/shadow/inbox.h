// The derivatives that have come in on the shadow, until they are asked for.

#ifndef JAXMPI_SHADOW_INBOX_H_
#define JAXMPI_SHADOW_INBOX_H_

#include <cstdint>
#include <optional>

#include "core/call.h"
#include "shadow/traffic.h"

namespace jaxmpi {

// Waits for the first derivative from a rank of COMM_WORLD that belongs where
// `header` says. Puts it in `data` if its digest is the header's, and returns
// its digest.
uint64_t ReceiveDerivative(const Call& call, const Array& data, int source,
                           const Header& header);

// Takes in what has come, unless another thread is doing so. Returns whether
// there was anything.
bool TakeInDerivatives();

struct Unclaimed {
  int source;
  Header header;
};

// One of those that were never asked for.
std::optional<Unclaimed> UnclaimedDerivative();

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_INBOX_H_
