#include "ops/requests.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "core/envelope.h"
#include "core/extent.h"
#include "ops/operations.h"

namespace jaxmpi {

// Only the thread that uses its communicator touches a request.
struct Request {
  Buffer buffer;
  Array message;
  Envelope envelope;
  Handle handle;
  uint64_t order;
  bool incoming;
  bool numbered;
  bool complete;
  std::string name, source;  // Of the call that posted it.
};

namespace {

std::mutex mutex;
auto& requests = *new std::map<int32_t, Request>;
uint64_t posted = 0;

// Adds a request with room for one row, and writes its ticket as the call's
// result. An id comes round again only after 2^31 requests.
Request& Open(const Call& c, Channel channel, bool incoming) {
  const Array& like = c.in();
  Buffer buffer(like.row * like.width);
  Array message{buffer.data(), like.row, like.width, like.type};
  Envelope& ticket = *c.matched[0] = c.envelopes[0];
  std::lock_guard lock(mutex);
  do {
    ticket.request = ++posted & INT32_MAX;
  } while (ticket.request == 0 || requests.count(ticket.request));
  Request request{.buffer = std::move(buffer),
                  .message = message,
                  .envelope = ticket,
                  .handle = {},
                  .order = posted,
                  .incoming = incoming,
                  .numbered = channel == Channel::kNumbered,
                  .complete = false,
                  .name = std::string(c.label.name),
                  .source = std::string(c.label.source)};
  return requests.emplace(ticket.request, std::move(request)).first->second;
}

Request& Find(const Call& c, const Envelope& ticket, bool incoming) {
  std::lock_guard lock(mutex);
  auto found = requests.find(ticket.request);
  if (found == requests.end() || found->second.incoming != incoming) {
    c.Fail(
        "expected a request in flight, but found one that was already "
        "waited for, or never posted");
  }
  return found->second;
}

void Close(const Request& request) {
  std::lock_guard lock(mutex);
  requests.erase(int32_t{request.envelope.request});
}

void Complete(const Call& c, Request& request);

// Numbers a message that has arrived. A receive posted before `order` that
// could have taken it must have matched already, so waiting for it is safe.
void NumberAfter(const Call& c, uint64_t order, Envelope& matched,
                 const Array& message) {
  if (matched.peer == mpi.PROC_NULL) return;
  std::vector<Request*> earlier;
  for (Request* request : c.comm->unnumbered) {
    const Envelope& from = request->envelope;
    if (request->order < order && TagsMatch(from.tag, matched.tag) &&
        (from.peer == matched.peer || from.peer == mpi.ANY_SOURCE)) {
      earlier.push_back(request);
    }
  }
  for (Request* request : earlier) Complete(c, *request);
  Number(matched, c.comm->received, message);
}

void Complete(const Call& c, Request& request) {
  if (request.complete) return;
  request.complete = true;
  Status status;
  int code = mpi.Wait(&request.handle, &status);
  request.envelope =
      Received(c, request.envelope, request.message, code, status);
  if (request.numbered) {
    auto& waiting = c.comm->unnumbered;
    waiting.erase(std::find(waiting.begin(), waiting.end(), &request));
    NumberAfter(c, request.order, request.envelope, request.message);
  }
}

}  // namespace

void NumberInOrder(const Call& c, Envelope& matched, const Array& message) {
  NumberAfter(c, UINT64_MAX, matched, message);
}

void Isend(const Call& c, Channel channel) {
  const Envelope to = c.envelopes[0];
  CheckOutgoing(c, to);
  Request& request = Open(c, channel, /*incoming=*/false);
  if (request.numbered) Number(*c.matched[0], c.comm->sent, c.in());
  std::copy_n(c.in().data, c.in().bytes(), request.message.data);
  Extent message(c, request.message);
  c.Check(mpi.Isend(request.message.data, message.count, message.type, to.peer,
                    to.tag, c.comm->handle, &request.handle));
}

void Irecv(const Call& c, Channel channel, bool alone) {
  const Envelope from = c.envelopes[0];
  CheckIncoming(c, from);
  if (!alone && from.peer == mpi.ANY_SOURCE) {
    c.Fail("expected one dtype in a message from ANY_SOURCE, but found more");
  }
  Request& request = Open(c, channel, /*incoming=*/true);
  if (request.numbered) c.comm->unnumbered.push_back(&request);
  Extent message(c, request.message);
  c.Check(mpi.Irecv(request.message.data, message.count, message.type,
                    from.peer, from.tag, c.comm->handle, &request.handle));
}

void WaitSend(const Call& c) {
  Request& request = Find(c, c.envelopes[0], /*incoming=*/false);
  Status status;
  c.Check(mpi.Wait(&request.handle, &status));
  *c.matched[0] = request.envelope;
  Close(request);
}

void WaitRecv(const Call& c, Channel channel) {
  Request& request = Find(c, c.envelopes[1], /*incoming=*/true);
  if (request.numbered != (channel == Channel::kNumbered) ||
      request.message.bytes() != c.out().bytes()) {
    c.Fail(
        "expected the transformations under which its irecv was posted, but "
        "found that only one of the two is under %s",
        request.message.bytes() == c.out().bytes() ? "differentiation"
                                                   : "this vmap");
  }
  Complete(c, request);
  std::copy_n(request.message.data, c.out().bytes(), c.out().data);
  *c.matched[0] = request.envelope;
  Close(request);
}

void ReportRequests() {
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
    poster.Report("its request (%s) was never waited for",
                  Describe(request.envelope).c_str());
  }
}

void AbandonRequests() {
  std::lock_guard lock(mutex);
  for (auto& [id, request] : requests) {
    if (request.complete) continue;
    if (request.incoming) mpi.Cancel(&request.handle);
    mpi.Request_free(&request.handle);
  }
}

}  // namespace jaxmpi
