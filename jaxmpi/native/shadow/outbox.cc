#include "shadow/outbox.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include "core/buffer.h"
#include "core/extent.h"
#include "core/poll.h"
#include "shadow/inbox.h"

namespace jaxmpi {
namespace {

using Clock = std::chrono::steady_clock;

// XLA may move a program to another thread between two calls, so `Settle` waits
// for other threads' sends too. But not for ever: they may be another
// program's, whose peer first needs this one to go on.
constexpr std::chrono::seconds kForOtherThreads{1};

struct Message {
  Buffer buffer;
  int64_t bytes;
  Handle request{};
  const Communicator* comm = nullptr;
  std::thread::id thread = std::this_thread::get_id();
  Peer peer{};  // On the user's communicator only.
  std::optional<Transfer> transfer{};
};

using Messages = std::list<Message>;

std::mutex mutex;
auto &attached = *new Messages, &detached = *new Messages;
std::atomic<bool> any_attached = false;  // Known without the lock.

// Returns a list of the one message.
Messages Start(const Call& c, Bytes prefix, Bytes data, int dest, int tag,
               Handle comm) {
  int64_t bytes = prefix.size() + data.size();
  Messages one;
  Message& message = one.emplace_back(Message{Buffer(bytes), bytes});
  std::ranges::copy(data, std::ranges::copy(prefix, message.buffer.data()).out);
  Extent extent(c, {nullptr, bytes, 1, mpi.BYTE});
  c.Check(mpi.Isend(message.buffer.data(), extent.count, extent.type, dest, tag,
                    comm, &message.request));
  message.comm = c.comm;
  return one;
}

bool HasLeft(const Call& c, Message& message) {
  int done = 0;
  Status status;
  c.Check(mpi.Test(&message.request, &done, &status));
  return done;
}

void Sweep(const Call& c, Messages& messages) {
  messages.remove_if([&](Message& message) { return HasLeft(c, message); });
  any_attached = !attached.empty();
}

void Attach(Messages one) {
  std::lock_guard lock(mutex);
  attached.splice(attached.end(), one);
  any_attached = true;
}

// Stops at the first that has not left, since thousands may wait behind it.
// Each test of one would also fetch the peers' messages, which MPICH keeps in a
// page each until they are taken in.
void SweepDetached(const Call& c) {
  while (!detached.empty() && HasLeft(c, detached.front())) {
    detached.pop_front();
  }
}

void Detach(const Call& c, Messages one) {
  std::lock_guard lock(mutex);
  detached.splice(detached.end(), one);
  SweepDetached(c);
}

Bytes Contents(const Array& array) {
  return {array.data, static_cast<size_t>(array.bytes())};
}

}  // namespace

void Post(const Call& c, Bytes prefix, const Array& data, int dest, int tag) {
  Messages one = Start(c, prefix, Contents(data), dest, tag, c.handle());
  one.front().peer = {dest, tag};
  one.front().transfer = {*c.comm->group, dest, tag, /*incoming=*/false};
  Attach(std::move(one));
}

void PostDerivative(const Call& c, const Header& header, const Array& data,
                    int dest, bool is_detached) {
  ++shadow_balance;
  Messages one = Start(c, BytesOf(header), Contents(data), dest,
                       static_cast<int>(ShadowTag::kDerivative), mpi.shadow);
  is_detached ? Detach(c, std::move(one)) : Attach(std::move(one));
}

void PostAside(Bytes message, int dest, int tag, Handle comm) {
  Call own;
  Detach(own, Start(own, message, {}, dest, tag, comm));
}

bool Settle(const Call& c) {
  if (!any_attached) return false;
  std::optional<Clock::time_point> limit;
  bool theirs = false;
  Awaiting awaiting(c.sending, Peer::kNone, 0);
  Poll(mutex, [&] {
    Sweep(c, attached);
    theirs = false;
    for (const Message& message : attached) {
      if (message.comm != c.comm) continue;
      if (message.thread == std::this_thread::get_id()) {
        c.sending.store(message.peer, std::memory_order_relaxed);
        TakeInDerivatives();
        return false;
      }
      theirs = true;
    }
    if (!theirs) return true;
    TakeInDerivatives();
    if (!limit) limit = Clock::now() + kForOtherThreads;
    if (Clock::now() < *limit) return false;
    for (Message& message : attached) {
      if (message.comm == c.comm) message.comm = nullptr;
    }
    return true;
  });
  return theirs;
}

bool SweepOutbox() {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return true;
  Sweep(Call(), attached);
  SweepDetached(Call());
  if (detached.empty()) return !attached.empty();
  // One slow peer must not keep the buffers of messages to the others.
  detached.splice(detached.end(), detached, detached.begin());
  return true;
}

bool ListOutbox(std::vector<Transfer>& transfers) {
  bool derivative = false;
  std::lock_guard lock(mutex);
  for (Messages* messages : {&attached, &detached}) {
    Sweep(Call(), *messages);
    for (const Message& message : *messages) {
      if (message.bytes < kLongTransferBytes) continue;
      if (message.transfer) transfers.push_back(*message.transfer);
      derivative |= !message.transfer;
    }
  }
  return derivative;
}

void AbandonOutbox() {
  std::lock_guard lock(mutex);
  for (Messages* messages : {&attached, &detached}) {
    for (Message& message : *messages) mpi.Request_free(&message.request);
  }
}

}  // namespace jaxmpi
