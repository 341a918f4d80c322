#include "ops/shadow_messages.h"

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "core/envelope.h"
#include "core/zero_marks.h"
#include "ops/operations.h"
#include "ops/parcel.h"
#include "shadow/inbox.h"
#include "shadow/outbox.h"
#include "shadow/progress.h"

namespace jaxmpi {
namespace {

std::mutex mutex;
// The communicator, peer and tag of each that is open. See Span in
// _ops/requests.py.
auto& spans = *new std::multiset<std::tuple<const Communicator*, int, int>>;
// For each key that is not unique, which communicator's it has stood for.
auto& users = *new std::map<uint64_t, std::weak_ptr<const Group>>;

auto FindSpan(const Call& c, const Envelope& envelope) {
  auto find = [&](int tag) { return spans.find({c.comm, envelope.peer, tag}); };
  if (auto same = find(envelope.tag); same != spans.end()) return same;
  if (envelope.tag != mpi.ANY_TAG) return find(mpi.ANY_TAG);
  auto any = spans.lower_bound({c.comm, envelope.peer, 0});
  bool fits = any != spans.end() && std::get<0>(*any) == c.comm &&
              std::get<1>(*any) == envelope.peer;
  return fits ? any : spans.end();
}

// A message that never ran has no id, and is known by its key, tag and order.
void RequireUnambiguous(const Call& c, const Envelope& envelope,
                        bool answers_receive) {
  std::lock_guard lock(mutex);
  if (answers_receive && FindSpan(c, envelope) != spans.end()) {
    c.Fail(
        "cannot transpose two receives from rank %d that never ran, and "
        "would be in flight together. Give each a tag of its own",
        envelope.peer);
  }
  if (c.comm->group->unique) return;
  auto& user = users[c.comm->group->key];
  if (auto other = user.lock(); other && other != c.comm->group) {
    c.Fail(
        "cannot transpose messages that never ran on two communicators with "
        "the same ranks, which jaxmpi cannot tell apart. Make them from "
        "COMM_WORLD by mpi4py, after importing jaxmpi, or use jax.vjp");
  }
  user = c.comm->group;
}

Header HeaderOf(const Call& c, const Envelope& envelope, Channel channel) {
  if (envelope.peer == mpi.ANY_SOURCE) {
    c.Fail("cannot transpose a receive from ANY_SOURCE that never ran");
  }
  CheckIncoming(c, envelope);
  return {IdOf(envelope), c.comm->group->key, c.signature.digest, envelope.tag,
          channel == Channel::kReversed};
}

int WorldRank(const Call& c, int peer) {
  int rank = c.comm->group->world_ranks[peer];
  if (rank == mpi.UNDEFINED) {
    c.Fail(
        "rank %d is outside this process's COMM_WORLD, so a point-to-point "
        "derivative cannot reach it",
        peer);
  }
  return rank;
}

}  // namespace

void SendOnShadow(const Call& c, Channel channel, const Envelope& to,
                  bool detached) {
  Header header = HeaderOf(c, to, channel);
  if (to.peer == mpi.PROC_NULL) return;
  if (!header.id) RequireUnambiguous(c, to, header.reversed);
  if (detached) StartProgress();
  PostDerivative(c, header, c.in(), WorldRank(c, to.peer), detached);
}

void ReceiveOnShadow(const Call& c, Channel channel, const Envelope& from) {
  Header header = HeaderOf(c, from, channel);
  if (from.peer == mpi.PROC_NULL) return GiveZeros(c);
  if (!header.id) RequireUnambiguous(c, from, false);
  Awaiting awaiting(c.receiving, from.peer, Peer::kOnShadow);
  RequireDigest(c, c.signature, from.peer,
                ReceiveDerivative(c, c.out(), WorldRank(c, from.peer), header));
}

void Span(const Call& c, bool opens) {
  const Envelope from = *c.matched[0] = c.envelopes[0];
  if (from.peer == mpi.PROC_NULL) return;
  std::lock_guard lock(mutex);
  if (opens) {
    spans.emplace(c.comm, from.peer, from.tag);
  } else if (auto span = FindSpan(c, from); span != spans.end()) {
    spans.erase(span);
  }
}

}  // namespace jaxmpi
