#include "shadow/wildcards.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "core/envelope.h"
#include "core/extent.h"

namespace jaxmpi {
namespace {

struct Receive {
  Communicator* comm;
  Envelope from;
  Array array;
  Handle* request;
};

using Receives = std::list<Receive>;

std::mutex mutex;
auto& held = *new Receives;  // In the order of their calls.

// Under the lock, as are the next four.
bool MustProbe(const Call& c, const Envelope& from) {
  if (from.peer == mpi.PROC_NULL) return false;
  return from.peer == mpi.ANY_SOURCE ||
         std::ranges::any_of(held, [&](auto& r) { return r.comm == c.comm; });
}

std::optional<Status> Probe(const Call& c, const Envelope& from) {
  int found = 0;
  Status status;
  c.Check(mpi.Iprobe(from.peer, from.tag, c.handle(), &found, &status));
  return found ? std::optional(status) : std::nullopt;
}

// Finds a message, unless a receive before `place` might want it.
std::optional<Status> ProbeBehind(const Call& c, const Envelope& from,
                                  Receives::iterator place) {
  auto status = Probe(c, from);
  auto comes_first = [&](auto& r) {
    return r.comm == c.comm && Probe(c, r.from);
  };
  if (!status || std::any_of(held.begin(), place, comes_first)) {
    return std::nullopt;
  }
  return status;
}

std::optional<Handle> Claim(const Call& c, const Envelope& from,
                            Receives::iterator place) {
  auto status = ProbeBehind(c, from, place);
  if (!status) return std::nullopt;
  int found = 0;
  Handle message;
  c.Check(mpi.Improbe(status->source(), status->tag(), c.handle(), &found,
                      &message, &*status));
  return found ? std::optional(message) : std::nullopt;
}

bool Match() {
  size_t before = held.size();
  for (auto next = held.begin(); next != held.end();) {
    auto receive = next++;
    Call own{.comm = receive->comm};
    if (auto message = Claim(own, receive->from, receive)) {
      Extent extent(own, receive->array);
      own.Check(mpi.Imrecv(receive->array.data, extent.count, extent.type,
                           &*message, receive->request));
      held.erase(receive);
    }
  }
  return held.size() < before;
}

}  // namespace

bool TryToPost(const Call& c, void* data, int count, Handle type,
               const Envelope& from, Handle& request) {
  if (mpi.loses_wildcards) {
    std::lock_guard lock(mutex);
    Match();
    if (MustProbe(c, from)) {
      auto message = Claim(c, from, held.end());
      if (message) c.Check(mpi.Imrecv(data, count, type, &*message, &request));
      return message.has_value();
    }
  }
  c.Check(
      mpi.Irecv(data, count, type, from.peer, from.tag, c.handle(), &request));
  return true;
}

bool PostOrHold(const Call& c, const Array& array, const Envelope& from,
                Handle& request) {
  if (mpi.loses_wildcards) {
    std::lock_guard lock(mutex);
    if (MustProbe(c, from)) {
      held.push_back({c.comm, from, array, &request});
      return true;
    }
  }
  Extent extent(c, array);
  c.Check(mpi.Irecv(array.data, extent.count, extent.type, from.peer, from.tag,
                    c.handle(), &request));
  return false;
}

bool IsHeld(const Handle& request) {
  if (!mpi.loses_wildcards) return false;
  std::lock_guard lock(mutex);
  Match();
  return std::ranges::any_of(held,
                             [&](auto& r) { return r.request == &request; });
}

bool MatchHeld() {
  std::unique_lock lock(mutex, std::try_to_lock);
  return lock && Match();
}

bool AnyHeld() {
  std::lock_guard lock(mutex);
  return !held.empty();
}

bool HasHeld(const Communicator& comm) {
  std::lock_guard lock(mutex);
  Match();
  return std::ranges::any_of(held, [&](auto& r) { return r.comm == &comm; });
}

std::optional<Envelope> StayBehindHeld(const Call& c, const Envelope& from) {
  auto competes = [&](auto& r) {
    return r.comm == c.comm && TagsMatch(r.from.tag, from.tag) &&
           (r.from.peer == from.peer || r.from.peer == mpi.ANY_SOURCE ||
            from.peer == mpi.ANY_SOURCE);
  };
  std::lock_guard lock(mutex);
  Match();
  if (std::ranges::none_of(held, competes)) return from;
  auto status = ProbeBehind(c, from, held.end());
  if (!status) return std::nullopt;
  Envelope narrowed = from;
  narrowed.peer = status->source();
  narrowed.tag = status->tag();
  return narrowed;
}

}  // namespace jaxmpi
