// Posts receives around a fault of MPICH's.
//
// With UCX, a receive from ANY_SOURCE never completes if its message has
// already come from another host: MPICH 5.0 ties the network's request to the
// user's only after the first has completed. A matched probe is not affected.
// So across hosts such a receive is held back until a probe finds its message,
// and later ones on its communicator queue behind it, to keep MPI's order.

#ifndef JAXMPI_SHADOW_WILDCARDS_H_
#define JAXMPI_SHADOW_WILDCARDS_H_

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

// Leaves them to MPI, since nothing can probe a communicator that is freed.
void ReleaseHeld(const Communicator& comm);

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_WILDCARDS_H_
