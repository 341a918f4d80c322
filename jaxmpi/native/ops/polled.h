// Makes a short collective by its non-blocking form, where that is faster.
//
// That was measured for MPICH on one host: see `Poll`. Across hosts a blocking
// one may have help from the network, and on a user's communicator it may have
// to meet mpi4py's.

#ifndef JAXMPI_OPS_POLLED_H_
#define JAXMPI_OPS_POLLED_H_

#include <cstdint>

#include "core/call.h"
#include "core/poll.h"

namespace jaxmpi {

// `arguments` are all but the communicator.
int PolledIfShort(const Call& c, const auto& blocking, const auto& nonblocking,
                  auto... arguments) {
  constexpr int64_t kMostBytes = 16 << 10;
  if (!mpi.polls_faster || !c.comm->is_default ||
      c.out().bytes() > kMostBytes) {
    return blocking(arguments..., c.handle());
  }
  Handle request;
  Status status;
  int code = nonblocking(arguments..., c.handle(), &request);
  return code ? code : Complete(request, status);
}

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_POLLED_H_
