#include "core/envelope.h"

#include <algorithm>
#include <cstring>

namespace jaxmpi {
namespace {

void CheckPeer(const Call& c, const char* what, int peer) {
  if ((peer < 0 || peer >= c.comm->size) && peer != mpi.PROC_NULL) {
    c.Fail("expected %s from 0 to %d, or PROC_NULL, but found %d", what,
           c.comm->size - 1, peer);
  }
}

void CheckTag(const Call& c, int tag) {
  if (tag < 0 || tag > mpi.max_tag) {
    c.Fail("expected a tag from 0 to %d, but found %d", mpi.max_tag, tag);
  }
}

}  // namespace

void CheckOutgoing(const Call& c, const Envelope& to) {
  CheckPeer(c, "dest", to.peer);
  CheckTag(c, to.tag);
}

void CheckIncoming(const Call& c, const Envelope& from) {
  if (from.peer != mpi.ANY_SOURCE) CheckPeer(c, "source", from.peer);
  if (from.tag != mpi.ANY_TAG) CheckTag(c, from.tag);
}

Envelope Received(const Call& c, Envelope from, const Array& message, int code,
                  const Status& status) {
  long long expected = message.bytes();
  int error_class = 0;
  if (code != 0) mpi.Error_class(code, &error_class);
  if (error_class == mpi.ERR_TRUNCATE) {
    c.Fail("expected %lld bytes from rank %d, but its message is longer",
           expected, from.peer == mpi.ANY_SOURCE ? status.source() : from.peer);
  }
  c.Check(code);
  if (from.peer == mpi.PROC_NULL) {
    std::fill_n(message.data, expected, 0);
    return from;
  }
  if (long long bytes = status.bytes(); bytes != expected) {
    c.Fail("expected %lld bytes from rank %d, but its message is shorter: %lld",
           expected, status.source(), bytes);
  }
  from.peer = status.source();
  from.tag = status.tag();
  return from;
}

void Number(Envelope& envelope, std::unordered_map<uint64_t, uint32_t>& counts,
            const Array& message) {
  if (envelope.peer == mpi.PROC_NULL) return;
  uint64_t stream = static_cast<uint64_t>(envelope.peer) << 32 | envelope.tag;
  envelope.serial = counts[stream]++ & INT32_MAX;
  uint64_t hash = 0;
  int64_t bytes = message.bytes(), step = (bytes / 512 + 1) * 8;
  for (int64_t at = 0; at < bytes; at += step) {
    uint64_t word = 0;
    std::memcpy(&word, message.data + at, std::min<int64_t>(8, bytes - at));
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  envelope.mark = hash;
}

std::string Describe(const Envelope& envelope) {
  std::string peer = std::to_string(envelope.peer);
  std::string tag = std::to_string(envelope.tag);
  if (envelope.peer == mpi.ANY_SOURCE) peer = "ANY_SOURCE";
  if (envelope.peer == mpi.PROC_NULL) peer = "PROC_NULL";
  if (envelope.tag == mpi.ANY_TAG) tag = "ANY_TAG";
  return "peer " + peer + ", tag " + tag;
}

}  // namespace jaxmpi
