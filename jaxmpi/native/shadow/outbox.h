// Sends that do not block. Each has a copy of its data, because XLA reuses an
// operand as soon as the handler returns.

#ifndef JAXMPI_SHADOW_OUTBOX_H_
#define JAXMPI_SHADOW_OUTBOX_H_

#include <cstdint>
#include <span>
#include <vector>

#include "core/call.h"
#include "core/transfer.h"
#include "shadow/traffic.h"

namespace jaxmpi {

using Bytes = std::span<const char>;

template <typename T>
Bytes BytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

// Starts to send `prefix`, then `data`, on the call's own communicator.
void Post(const Call& call, Bytes prefix, const Array& data, int dest, int tag);

// Starts to send a derivative to a rank of COMM_WORLD. `Settle` does not wait
// for one that is `detached`.
void PostDerivative(const Call& call, const Header& header, const Array& data,
                    int dest, bool detached);

// Starts to send a short message of our own, for which nothing waits.
void PostAside(Bytes message, int dest, int tag, Handle comm);

// Waits until what this thread posted for the call's communicator has left. It
// takes in derivatives meanwhile, as the peer may be waiting in the same way.
// Returns whether it left some that other threads posted.
bool Settle(const Call& call);

// Discards some sends that have finished. Returns whether any is left.
bool SweepOutbox();

// Adds the long messages that have not left. Returns whether a derivative is
// among them, which is sure to be taken in.
bool ListOutbox(std::vector<Transfer>& transfers);

// Gives up the sends. MPI may still hold their buffers, so those stay.
void AbandonOutbox();

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_OUTBOX_H_
