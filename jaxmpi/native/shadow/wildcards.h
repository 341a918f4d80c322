// Posts receives around a fault of MPICH's.
//
// With UCX, a receive from ANY_SOURCE never completes if its message has
// already come from another host: MPICH 5.0 ties the network's request to the
// user's only after the first has completed. A matched probe is not affected.
// So across hosts such a receive is held back until a probe finds its message,
// and later ones on its communicator queue behind it, to keep MPI's order.

#ifndef JAXMPI_SHADOW_WILDCARDS_H_
#define JAXMPI_SHADOW_WILDCARDS_H_

#include <optional>

#include "core/call.h"

namespace jaxmpi {

// MPI_Irecv for a blocking call. Returns false if it must be tried again.
bool TryToPost(const Call& call, void* data, int count, Handle type,
               const Envelope& from, Handle& request);

// MPI_Irecv, now or later. Returns true for later, and then sets `request` by
// the time that `IsHeld` is false of it.
bool PostOrHold(const Call& call, const Array& array, const Envelope& from,
                Handle& request);

bool IsHeld(const Handle& request);

// Posts those whose messages have come. Returns whether there were any.
bool MatchHeld();

bool AnyHeld();
bool HasHeld(const Communicator& comm);

// For a receive or a probe of mpi4py's. Returns `from`, narrowed if need be, so
// that it cannot match the message of a held receive. Returns nothing if that
// must be tried again.
std::optional<Envelope> StayBehindHeld(const Call& call, const Envelope& from);

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_WILDCARDS_H_
