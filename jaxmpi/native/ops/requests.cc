#include "ops/requests.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory_resource>
#include <set>
#include <unordered_map>

#include "core/envelope.h"
#include "shadow/wildcards.h"

namespace jaxmpi {
namespace {

using Table = std::pmr::unordered_map<int32_t, Request>;

// The pool keeps requests side by side, in about the order of their waits.
auto& pool = *new std::pmr::unsynchronized_pool_resource;
auto& requests = *new Table(&pool);
std::atomic<uint64_t> posted = 0;

// MPICH keeps 1 KiB or more for a request until it is tested, so thousands that
// are left for their waits would fall out of the cache. A receive that stays
// open must not hold up the sends, so each direction has a cursor.
void CompleteOldest(bool incoming) {
  constexpr size_t kFewRequests = 64;
  static uint64_t cursors[2] = {};
  uint64_t& passed = cursors[incoming];
  if (requests.size() < kFewRequests) {
    passed = posted;
    return;
  }
  if (AnyHeld()) return;  // Each test would probe for all of those.
  for (; passed < posted; ++passed) {
    auto next = requests.find((passed + 1) & INT32_MAX);
    if (next == requests.end() || next->second.incoming != incoming) continue;
    if (!IsComplete(next->second)) return;
  }
}

// All the requests of one line of code share theirs.
const Poster* PosterOf(const Call& c) {
  using View = std::tuple<std::string_view, std::string_view>;
  static auto& posters = *new std::set<Poster, std::less<>>;
  auto found = posters.find(View(c.label.name, c.label.source));
  if (found != posters.end()) return &*found;
  return &*posters.emplace(c.label.name, c.label.source).first;
}

}  // namespace

// An id comes round again only after 2^31 requests.
Request& OpenRequest(const Call& c, Request request, Envelope& ticket) {
  CompleteOldest(request.incoming);
  do {
    ticket.request = ++posted & INT32_MAX;
  } while (ticket.request == 0 || requests.count(ticket.request));
  request.envelope = ticket;
  request.order = posted;
  request.poster = PosterOf(c);
  return requests.emplace(ticket.request, std::move(request)).first->second;
}

Request& FindRequest(const Call& c, const Envelope& ticket, bool incoming) {
  auto found = requests.find(ticket.request);
  if (found == requests.end() || found->second.incoming != incoming) {
    c.Fail(
        "expected a request in flight, but found one that was already "
        "waited for, or never posted");
  }
  return found->second;
}

bool IsComplete(Request& request) {
  if (!request.complete && !IsHeld(request.handle)) {
    int done = 0;
    Receipt& receipt = request.receipt;
    receipt.code = mpi.Test(&request.handle, &done, &receipt.status);
    request.complete = done || receipt.code != 0;
  }
  return request.complete;
}

Request CloseRequest(Request& request) {
  constexpr size_t kMostKept = 100'000;  // Some 50 MiB of the pool.
  Request closed = std::move(request);
  requests.erase(closed.envelope.request);
  if (requests.empty() && requests.bucket_count() > kMostKept) {
    Table(&pool).swap(requests);
    pool.release();
  }
  return closed;
}

uint64_t RequestsPosted() { return posted; }

bool HasRequests(const Communicator& comm) {
  std::lock_guard lock(request_mutex);
  return std::ranges::any_of(
      requests, [&](auto& entry) { return entry.second.comm == &comm; });
}

void ListRequests(std::vector<Transfer>& transfers) {
  std::lock_guard lock(request_mutex);
  for (auto& [id, request] : requests) {
    if (request.bytes < kLongTransferBytes || IsComplete(request)) continue;
    transfers.emplace_back(*request.comm->group, request.envelope.peer,
                           request.envelope.tag, request.incoming);
  }
}

bool ReportRequests() {
  constexpr size_t kMostLines = 10;
  std::lock_guard lock(request_mutex);
  std::map<uint64_t, const Request*> in_order;
  for (auto& [id, request] : requests) in_order[request.order] = &request;
  size_t lines = 0;
  for (auto [order, request] : in_order) {
    if (++lines > kMostLines) {
      Call().Report("%zu more requests were never waited for",
                    requests.size() - kMostLines);
      break;
    }
    const auto& [name, source] = *request->poster;
    Call poster{.label = {.name = name, .source = source}};
    poster.Report(
        "its request (%s) was never waited for",
        Describe(request->envelope.peer, request->envelope.tag).c_str());
  }
  return lines > 0;
}

}  // namespace jaxmpi
