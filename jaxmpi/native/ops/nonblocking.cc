#include "ops/nonblocking.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "core/envelope.h"
#include "core/extent.h"
#include "core/poll.h"
#include "ops/operations.h"
#include "ops/parcel.h"
#include "ops/requests.h"
#include "shadow/progress.h"
#include "shadow/wildcards.h"

namespace jaxmpi {
namespace {

// The receives that are yet to get their labels, in the order posted.
auto& unlabelled = *new std::map<uint64_t, Request*>;

Request Prepare(const Call& c, Channel channel, bool incoming) {
  // A peer may block until its derivative is taken in, while we are elsewhere.
  if (channel == Channel::kNumbered) StartProgress();
  int64_t bytes = c.in().row * c.in().width;
  return {.comm = c.comm,
          .channel = channel,
          .wrapping = WrappingOf(c, channel, bytes),
          .incoming = incoming,
          .bytes = bytes,
          .buffer = Buffer(sizeof(Stamp) + bytes)};
}

// Under the lock. Gives their labels to the receives before `order` that took a
// message from there, and returns false if it must be tried again. One that
// could have taken such a message has matched already, so will complete.
bool LabelEarlier(const Call& c, uint64_t order, int source, int tag) {
  for (auto next = unlabelled.begin();
       next != unlabelled.end() && next->first < order;) {
    auto entry = next++;
    Request& request = *entry->second;
    const Envelope& from = request.envelope;
    if (!TagsMatch(from.tag, tag)) continue;
    if (from.peer != source && from.peer != mpi.ANY_SOURCE) continue;
    if (!IsComplete(request)) return false;
    const Status& status = request.receipt.status;
    if (status.source() != source || status.tag() != tag) continue;
    // One of the wrong length may have no label, and fails when waited for.
    if (request.receipt.code == 0 && status.bytes() == request.bytes) {
      request.label = TakeLabel(c, source, tag);
      if (!request.label) return false;
    }
    unlabelled.erase(entry);
  }
  return true;
}

}  // namespace

uint64_t LabelInOrder(const Call& c, const Envelope& matched,
                      uint64_t posted_before) {
  std::optional<uint64_t> label;
  Poll(request_mutex, [&] {
    if (LabelEarlier(c, posted_before + 1, matched.peer, matched.tag)) {
      label = TakeLabel(c, matched.peer, matched.tag);
    }
    return label.has_value();
  });
  return label.value_or(0);
}

void Isend(const Call& c, Channel channel) {
  Envelope& to = *c.matched[0] = c.envelopes[0];
  Request prepared = Prepare(c, channel, /*incoming=*/false);
  Stamp stamp = Dispatch(c, channel, prepared.wrapping, to);
  std::memcpy(prepared.buffer.data(), &stamp, sizeof(stamp));
  std::copy_n(c.in().data, prepared.bytes, prepared.data());
  std::lock_guard lock(request_mutex);
  Request& request = OpenRequest(c, std::move(prepared), to);
  Array wire = request.wire(c.in());
  Extent extent(c, wire);
  c.Check(mpi.Isend(wire.data, extent.count, extent.type, to.peer, to.tag,
                    c.handle(), &request.handle));
}

void Irecv(const Call& c, Channel channel, bool alone) {
  Envelope& from = *c.matched[0] = c.envelopes[0];
  CheckIncoming(c, from);
  if (!alone && from.peer == mpi.ANY_SOURCE) {
    c.Fail("expected one dtype in a message from ANY_SOURCE, but found more");
  }
  Request prepared = Prepare(c, channel, /*incoming=*/true);
  std::lock_guard lock(request_mutex);
  Request& request = OpenRequest(c, std::move(prepared), from);
  if (PostOrHold(c, request.wire(c.in()), from, request.handle)) {
    StartProgress();  // The sender may block while we are in some other call.
  }
  if (request.wrapping == Wrapping::kLabelled && from.peer != mpi.PROC_NULL) {
    unlabelled[request.order] = &request;
  }
}

void WaitSend(const Call& c) {
  const Envelope ticket = c.envelopes[0];
  Awaiting awaiting(c.sending, ticket.peer, ticket.tag);
  Poll(request_mutex, [&] {
    Request& request = FindRequest(c, ticket, /*incoming=*/false);
    if (!IsComplete(request)) return false;
    c.Check(request.receipt.code);
    *c.matched[0] = request.envelope;
    CloseRequest(request);
    return true;
  });
}

void WaitRecv(const Call& c, Channel channel) {
  const Envelope ticket = c.envelopes[1];
  Awaiting awaiting(c.receiving, ticket.peer, ticket.tag);
  Poll(request_mutex, [&] {
    Request& request = FindRequest(c, ticket, /*incoming=*/true);
    if (request.channel != channel || request.bytes != c.out().bytes()) {
      c.Fail(
          "expected the transformations under which its irecv was posted, but "
          "found that only one of the two is under %s",
          request.bytes == c.out().bytes() ? "differentiation" : "this vmap");
    }
    if (!IsComplete(request)) return false;
    const Status& status = request.receipt.status;
    if (unlabelled.count(request.order) && request.receipt.code == 0 &&
        !LabelEarlier(c, request.order + 1, status.source(), status.tag())) {
      return false;
    }
    unlabelled.erase(request.order);
    return true;
  });
  std::unique_lock lock(request_mutex);
  Request request = CloseRequest(FindRequest(c, ticket, /*incoming=*/true));
  lock.unlock();
  Array wire = request.wire(c.out());
  std::memcpy(&request.receipt.stamp, wire.data,
              std::min<size_t>(sizeof(Stamp), wire.bytes()));
  Envelope& matched = *c.matched[0] =
      Accept(c, c.signature, request.envelope, request.wrapping, request.bytes,
             request.receipt);
  if (request.label)
    RequireDigest(c, c.signature, matched.peer, *request.label);
  if (matched.peer == mpi.PROC_NULL) {
    std::fill_n(c.out().data, request.bytes, 0);
  } else {
    std::copy_n(request.data(), request.bytes, c.out().data);
  }
}

}  // namespace jaxmpi
