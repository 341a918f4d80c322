#include "core/envelope.h"

namespace jaxmpi {
namespace {

// _ops/envelopes.py gives this for a traced value that 32 bits cannot hold.
constexpr int kTooWide = INT32_MIN;

std::string Found(int value) {
  return value == kTooWide ? "one beyond 32 bits" : std::to_string(value);
}

void CheckPeer(const Call& c, const char* what, int peer) {
  if ((peer < 0 || peer >= c.comm->size) && peer != mpi.PROC_NULL) {
    c.Fail("expected %s from 0 to %d, or PROC_NULL, but found %s", what,
           c.comm->size - 1, Found(peer).c_str());
  }
}

void CheckTag(const Call& c, int tag) {
  if (tag < 0 || tag > mpi.max_tag) {
    c.Fail("expected a tag from 0 to %d, but found %s", mpi.max_tag,
           Found(tag).c_str());
  }
}

}  // namespace

void CheckOutgoing(const Call& c, const Envelope& to) {
  CheckPeer(c, "dest", to.peer);
  CheckTag(c, to.tag);
}

void CheckIncoming(const Call& c, const Envelope& from) {
  if (from.peer != mpi.ANY_SOURCE) {
    CheckPeer(c, "source", from.peer);
  } else if (c.role == Role::kReplay) {
    c.Fail(
        "a while_loop cannot replay a receive from ANY_SOURCE, which might "
        "match another message this time. Name the source, or use lax.scan");
  }
  if (from.tag != mpi.ANY_TAG) CheckTag(c, from.tag);
}

std::string Describe(int peer, int tag) {
  std::string rank = std::to_string(peer);
  if (peer == mpi.ANY_SOURCE) rank = "ANY_SOURCE";
  if (peer == mpi.PROC_NULL) rank = "PROC_NULL";
  return "peer " + rank + ", tag " +
         (tag == mpi.ANY_TAG ? "ANY_TAG" : std::to_string(tag));
}

}  // namespace jaxmpi
