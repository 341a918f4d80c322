// Messages between two ranks.

#include <algorithm>
#include <cstring>

#include "counts.h"
#include "mailbox.h"
#include "operations.h"
#include "status.h"

namespace jaxmpi {
namespace {

// As Channel in _message_ops.py.
enum Channel { kPlain, kNumbered, kShadow, kReversed };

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

void CheckOutgoing(const Call& c, const Envelope& to) {
  CheckPeer(c, "dest", to.peer);
  CheckTag(c, to.tag);
}

void CheckIncoming(const Call& c, const Envelope& from) {
  if (from.peer != mpi.ANY_SOURCE) CheckPeer(c, "source", from.peer);
  if (from.tag != mpi.ANY_TAG) CheckTag(c, from.tag);
}

// Checks what a receive into `c.out` returned, and notes what it matched.
void Received(const Call& c, const Envelope& from, int code,
              const Status& status) {
  long long expected = c.out.bytes();
  int error_class = 0;
  if (code != 0) mpi.Error_class(code, &error_class);
  if (error_class == mpi.ERR_TRUNCATE) {
    c.Fail("expected %lld bytes from rank %d, but its message is longer",
           expected, from.peer == mpi.ANY_SOURCE ? status.source() : from.peer);
  }
  c.Check(code);
  FillStatus(from.status, status);
  *c.matched = from;
  if (from.peer == mpi.PROC_NULL) {
    std::fill_n(c.out.data, expected, 0);
    return;
  }
  if (long long bytes = status.bytes(); bytes != expected) {
    c.Fail("expected %lld bytes from rank %d, but its message is shorter: %lld",
           expected, status.source(), bytes);
  }
  c.matched->peer = status.source();
  c.matched->tag = status.tag();
}

// Gives a message the name by which both ends will match its derivatives.
//
// The serial counts the differentiated messages with this peer and tag. The
// mark samples the contents: communicators that were split off with the same
// ranks have the same key, as MPI offers no way to tell them apart.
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

Header ShadowHeader(const Call& c, const Envelope& envelope, Channel channel,
                    const Array& message) {
  if (envelope.peer == mpi.ANY_SOURCE) {
    c.Fail("cannot transpose a receive from ANY_SOURCE that never ran");
  }
  CheckIncoming(c, envelope);
  return {c.comm->key,   envelope.tag,         envelope.serial,
          envelope.mark, channel == kReversed, message.bytes()};
}

}  // namespace

void Send(const Call& c) {
  auto channel = static_cast<Channel>(c.fields[0]);
  bool last = c.fields[1];
  const Envelope to = *c.envelopes[0];
  *c.matched = to;
  if (channel == kShadow || channel == kReversed) {
    Header header = ShadowHeader(c, to, channel, c.in);
    if (to.peer != mpi.PROC_NULL) PostOnShadow(c, to.peer, header);
  } else {
    CheckOutgoing(c, to);
    if (channel == kNumbered) Number(*c.matched, c.comm->sent, c.in);
    if (last) {
      Extent message(c, c.in);
      c.Check(mpi.Send(c.in.data, message.count, message.type, to.peer, to.tag,
                       c.comm->handle));
    } else if (to.peer != mpi.PROC_NULL) {
      Post(c, to.peer, to.tag);
    }
  }
  if (last) Settle(c);
}

void Recv(const Call& c) {
  auto channel = static_cast<Channel>(c.fields[0]);
  bool last = c.fields[1];
  const Envelope from = *c.envelopes[0];
  if (channel == kShadow || channel == kReversed) {
    Header header = ShadowHeader(c, from, channel, c.out);
    *c.matched = from;
    if (from.peer == mpi.PROC_NULL) {
      std::fill_n(c.out.data, c.out.bytes(), 0);
    } else {
      ReceiveOnShadow(c, from.peer, header);
    }
  } else {
    CheckIncoming(c, from);
    Extent message(c, c.out);
    Status status;
    int code = mpi.Recv(c.out.data, message.count, message.type, from.peer,
                        from.tag, c.comm->handle, &status);
    Received(c, from, code, status);
    if (channel == kNumbered) Number(*c.matched, c.comm->received, c.out);
  }
  if (last) Settle(c);
}

void Sendrecv(const Call& c) {
  const Envelope to = *c.envelopes[0], from = *c.envelopes[1];
  CheckOutgoing(c, to);
  CheckIncoming(c, from);
  Extent sent(c, c.in), received(c, c.out);
  Status status;
  int code = mpi.Sendrecv(c.in.data, sent.count, sent.type, to.peer, to.tag,
                          c.out.data, received.count, received.type, from.peer,
                          from.tag, c.comm->handle, &status);
  Received(c, from, code, status);
}

}  // namespace jaxmpi
