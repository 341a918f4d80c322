#include "ops/requests.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "core/buffer.h"
#include "core/envelope.h"
#include "core/extent.h"
#include "core/poll.h"
#include "ops/operations.h"
#include "ops/parcel.h"
#include "shadow/progress.h"
#include "shadow/wildcards.h"

namespace jaxmpi {
namespace {

struct Request {
  const Communicator* comm;
  Channel channel;
  Wrapping wrapping;
  bool incoming;
  int64_t bytes;             // Of the data.
  Buffer buffer;             // Room for a stamp, then the data.
  std::string name, source;  // Of the call that posted it.
  Envelope envelope{};
  uint64_t order = 0;
  Handle handle{};
  bool complete = false;
  Receipt receipt{};
  std::optional<uint64_t> label{};

  char* data() const { return buffer.data() + sizeof(Stamp); }

  // What MPI is given.
  Array wire(const Array& like) const {
    if (wrapping != Wrapping::kStamped) {
      return {data(), like.row, like.width, like.type};
    }
    return {buffer.data(), bytes + int64_t{sizeof(Stamp)}, 1, mpi.BYTE};
  }
};

// Any thread may test a request, under this lock.
std::mutex mutex;
auto& requests = *new std::map<int32_t, Request>;
// The receives that are yet to get their labels, in the order posted.
auto& unlabelled = *new std::map<uint64_t, Request*>;
std::atomic<uint64_t> posted = 0;

Request Prepare(const Call& c, Channel channel, bool incoming) {
  // A peer may block until its derivative is taken in, while we are elsewhere.
  if (channel == Channel::kNumbered) StartProgress();
  int64_t bytes = c.in().row * c.in().width;
  return {.comm = c.comm,
          .channel = channel,
          .wrapping = WrappingOf(c, channel, bytes),
          .incoming = incoming,
          .bytes = bytes,
          .buffer = Buffer(sizeof(Stamp) + bytes),
          .name = std::string(c.label.name),
          .source = std::string(c.label.source)};
}

// Under the lock. An id comes round again only after 2^31 requests.
Request& Open(Request request, Envelope& ticket) {
  do {
    ticket.request = ++posted & INT32_MAX;
  } while (ticket.request == 0 || requests.count(ticket.request));
  request.envelope = ticket;
  request.order = posted;
  return requests.emplace(ticket.request, std::move(request)).first->second;
}

Request& Find(const Call& c, const Envelope& ticket, bool incoming) {
  auto found = requests.find(ticket.request);
  if (found == requests.end() || found->second.incoming != incoming) {
    c.Fail(
        "expected a request in flight, but found one that was already "
        "waited for, or never posted");
  }
  return found->second;
}

// Under the lock.
bool IsComplete(Request& request) {
  if (!request.complete && !IsHeld(request.handle)) {
    int done = 0;
    Receipt& receipt = request.receipt;
    receipt.code = mpi.Test(&request.handle, &done, &receipt.status);
    request.complete = done || receipt.code != 0;
  }
  return request.complete;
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

uint64_t RequestsPosted() { return posted; }

uint64_t LabelInOrder(const Call& c, const Envelope& matched,
                      uint64_t posted_before) {
  std::optional<uint64_t> label;
  Poll(mutex, [&] {
    if (LabelEarlier(c, posted_before + 1, matched.peer, matched.tag)) {
      label = TakeLabel(c, matched.peer, matched.tag);
    }
    return label.has_value();
  });
  return label.value_or(0);
}

void Isend(const Call& c, Channel channel) {
  Envelope& to = *c.matched[0] = c.envelopes[0];
  Request request = Prepare(c, channel, /*incoming=*/false);
  Stamp stamp = Dispatch(c, channel, request.wrapping, to);
  std::memcpy(request.buffer.data(), &stamp, sizeof(stamp));
  std::copy_n(c.in().data, request.bytes, request.data());
  Array wire = request.wire(c.in());
  Extent extent(c, wire);
  c.Check(mpi.Isend(wire.data, extent.count, extent.type, to.peer, to.tag,
                    c.handle(), &request.handle));
  std::lock_guard lock(mutex);
  Open(std::move(request), to);
}

void Irecv(const Call& c, Channel channel, bool alone) {
  Envelope& from = *c.matched[0] = c.envelopes[0];
  CheckIncoming(c, from);
  if (!alone && from.peer == mpi.ANY_SOURCE) {
    c.Fail("expected one dtype in a message from ANY_SOURCE, but found more");
  }
  Request prepared = Prepare(c, channel, /*incoming=*/true);
  std::lock_guard lock(mutex);
  Request& request = Open(std::move(prepared), from);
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
  Poll(mutex, [&] {
    Request& request = Find(c, ticket, /*incoming=*/false);
    if (!IsComplete(request)) return false;
    c.Check(request.receipt.code);
    *c.matched[0] = request.envelope;
    requests.erase(ticket.request);
    return true;
  });
}

void WaitRecv(const Call& c, Channel channel) {
  const Envelope ticket = c.envelopes[1];
  Awaiting awaiting(c.receiving, ticket.peer, ticket.tag);
  decltype(requests.extract(0)) node;
  Poll(mutex, [&] {
    Request& request = Find(c, ticket, /*incoming=*/true);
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
    node = requests.extract(ticket.request);
    return true;
  });
  Request& request = node.mapped();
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

bool HasRequests(const Communicator& comm) {
  std::lock_guard lock(mutex);
  return std::ranges::any_of(
      requests, [&](auto& entry) { return entry.second.comm == &comm; });
}

void ListRequests(std::vector<Transfer>& transfers) {
  std::lock_guard lock(mutex);
  for (auto& [id, request] : requests) {
    if (request.bytes < kLongTransferBytes || IsComplete(request)) continue;
    transfers.emplace_back(*request.comm->group, request.envelope.peer,
                           request.envelope.tag, request.incoming);
  }
}

bool ReportRequests() {
  constexpr size_t kMostLines = 10;
  std::lock_guard lock(mutex);
  size_t lines = 0;
  for (auto& [id, request] : requests) {
    if (++lines > kMostLines) {
      Call().Report("%zu more requests were never waited for",
                    requests.size() - kMostLines);
      break;
    }
    Call poster{.label = {.name = request.name, .source = request.source}};
    poster.Report(
        "its request (%s) was never waited for",
        Describe(request.envelope.peer, request.envelope.tag).c_str());
  }
  return lines > 0;
}

}  // namespace jaxmpi
