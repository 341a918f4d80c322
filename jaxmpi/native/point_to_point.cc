// Blocking messages between two ranks.

#include <algorithm>

#include "counts.h"
#include "mailbox.h"
#include "messages.h"
#include "operations.h"
#include "requests.h"
#include "status.h"

namespace jaxmpi {
namespace {

void Finish(const Call& c, const Envelope& from, int code,
            const Status& status) {
  *c.matched = Received(c, from, c.out, code, status);
  FillStatus(from.slot, status);
}

// See Span in _request_ops.py.
auto FindSpan(const Call& c, const Envelope& envelope) {
  auto& spans = c.comm->spans;
  return std::find_if(spans.begin(), spans.end(), [&](auto span) {
    return span.first == envelope.peer && TagsMatch(span.second, envelope.tag);
  });
}

Header ShadowHeader(const Call& c, const Envelope& envelope, Channel channel,
                    const Array& message) {
  if (envelope.peer == mpi.ANY_SOURCE) {
    c.Fail("cannot transpose a receive from ANY_SOURCE that never ran");
  }
  CheckIncoming(c, envelope);
  auto kind = channel == kReversed ? Header::kReversed : Header::kForward;
  return {c.comm->key,   envelope.tag, envelope.serial,
          envelope.mark, kind,         message.bytes()};
}

}  // namespace

void Send(const Call& c) {
  auto channel = static_cast<Channel>(c.fields[0]);
  bool last = c.fields[1], detached = c.fields[5];
  const Envelope to = *c.envelopes[0];
  *c.matched = to;
  if (channel == kShadow || channel == kReversed) {
    Header header = ShadowHeader(c, to, channel, c.in);
    if (channel == kReversed && FindSpan(c, to) != c.comm->spans.end()) {
      c.Fail("cannot transpose two receives from rank %d that never ran, and "
             "would be in flight together. Give each a tag of its own",
             to.peer);
    }
    if (to.peer != mpi.PROC_NULL) PostOnShadow(c, to.peer, header, detached);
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
    Finish(c, from, code, status);
    if (channel == kNumbered) NumberInOrder(c, *c.matched);
  }
  if (last) Settle(c);
}

void Span(const Call& c) {
  const Envelope from = *c.matched = *c.envelopes[0];
  if (from.peer == mpi.PROC_NULL) return;
  if (c.fields[0]) {
    c.comm->spans.emplace_back(from.peer, from.tag);
  } else if (auto span = FindSpan(c, from); span != c.comm->spans.end()) {
    c.comm->spans.erase(span);
  }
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
  Finish(c, from, code, status);
}

}  // namespace jaxmpi
