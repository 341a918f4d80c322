#include "requests.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "buffer.h"
#include "counts.h"
#include "messages.h"
#include "operations.h"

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
  std::string label;
};

namespace {

std::mutex mutex;
auto& requests = *new std::map<int32_t, Request>;
uint64_t posted = 0;

// Adds a request with room for one row of `like`, and makes `c.matched` its
// ticket. A slot comes round again only after 2^31 requests.
Request& Open(const Call& c, const Array& like, bool incoming) {
  Buffer buffer(like.row * like.width);
  Array message{buffer.data(), like.row, like.width, like.type};
  Envelope& ticket = *c.matched = *c.envelopes[0];
  std::lock_guard lock(mutex);
  do {
    ticket.slot = ++posted & INT32_MAX;
  } while (ticket.slot == 0 || requests.count(ticket.slot));
  Request request{std::move(buffer), message, ticket, {}, posted, incoming,
                  c.fields[0] == kNumbered, false, std::string(c.label.text)};
  return requests.emplace(ticket.slot, std::move(request)).first->second;
}

Request& Find(const Call& c, const Envelope& ticket, bool incoming) {
  std::lock_guard lock(mutex);
  auto found = requests.find(ticket.slot);
  if (found == requests.end() || found->second.incoming != incoming) {
    c.Fail("expected a request in flight, but found one that was already "
           "waited for, or never posted");
  }
  return found->second;
}

void Close(const Request& request) {
  std::lock_guard lock(mutex);
  requests.erase(int32_t{request.envelope.slot});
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

void NumberInOrder(const Call& c, Envelope& matched) {
  NumberAfter(c, UINT64_MAX, matched, c.out);
}

void Isend(const Call& c) {
  const Envelope to = *c.envelopes[0];
  CheckOutgoing(c, to);
  Request& request = Open(c, c.in, /*incoming=*/false);
  if (request.numbered) Number(*c.matched, c.comm->sent, c.in);
  std::copy_n(c.in.data, c.in.bytes(), request.message.data);
  Extent message(c, request.message);
  c.Check(mpi.Isend(request.message.data, message.count, message.type, to.peer,
                    to.tag, c.comm->handle, &request.handle));
}

void Irecv(const Call& c) {
  const Envelope from = *c.envelopes[0];
  CheckIncoming(c, from);
  if (bool alone = c.fields[1]; !alone && from.peer == mpi.ANY_SOURCE) {
    c.Fail("expected one dtype in a message from ANY_SOURCE, but found more");
  }
  Request& request = Open(c, c.in, /*incoming=*/true);
  if (request.numbered) c.comm->unnumbered.push_back(&request);
  Extent message(c, request.message);
  c.Check(mpi.Irecv(request.message.data, message.count, message.type,
                    from.peer, from.tag, c.comm->handle, &request.handle));
}

void WaitSend(const Call& c) {
  Request& request = Find(c, *c.envelopes[0], /*incoming=*/false);
  Status status;
  c.Check(mpi.Wait(&request.handle, &status));
  *c.matched = request.envelope;
  Close(request);
}

void WaitRecv(const Call& c) {
  Request& request = Find(c, *c.envelopes[1], /*incoming=*/true);
  if (request.numbered != (c.fields[0] == kNumbered) ||
      request.message.bytes() != c.out.bytes()) {
    c.Fail("expected the transformations under which its irecv was posted, but "
           "found that only one of the two is under %s",
           request.message.bytes() == c.out.bytes() ? "differentiation"
                                                    : "this vmap");
  }
  Complete(c, request);
  std::copy_n(request.message.data, c.out.bytes(), c.out.data);
  *c.matched = request.envelope;
  Close(request);
}

void ReportRequests() {
  constexpr size_t kMostLines = 10;
  std::lock_guard lock(mutex);
  size_t lines = 0;
  for (auto& [slot, request] : requests) {
    if (++lines > kMostLines) {
      Errand("").Report("%zu more requests were never waited for",
                        requests.size() - kMostLines);
      break;
    }
    Errand(request.label).Report("its request (%s) was never waited for",
                                 Describe(request.envelope).c_str());
  }
}

void AbandonRequests() {
  std::lock_guard lock(mutex);
  for (auto& [slot, request] : requests) {
    if (request.complete) continue;
    if (request.incoming) mpi.Cancel(&request.handle);
    mpi.Request_free(&request.handle);
  }
}

}  // namespace jaxmpi
