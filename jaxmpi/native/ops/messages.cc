// Blocking messages between two ranks.

#include <algorithm>

#include "core/envelope.h"
#include "core/extent.h"
#include "core/status.h"
#include "ops/operations.h"
#include "ops/requests.h"
#include "shadow/queues.h"

namespace jaxmpi {
namespace {

void Finish(const Call& c, const Envelope& from, int code,
            const Status& status) {
  *c.matched[0] = Received(c, from, c.out(), code, status);
  FillStatus(from.status, status);
}

// See Span in _ops/requests.py.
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
  auto kind =
      channel == Channel::kReversed ? Header::kReversed : Header::kForward;
  return {c.comm->key,   envelope.tag, envelope.serial,
          envelope.mark, kind,         message.bytes()};
}

}  // namespace

void Send(const Call& c, Channel channel, bool last, bool detached) {
  const Envelope to = c.envelopes[0];
  *c.matched[0] = to;
  if (channel == Channel::kShadow || channel == Channel::kReversed) {
    Header header = ShadowHeader(c, to, channel, c.in());
    if (channel == Channel::kReversed &&
        FindSpan(c, to) != c.comm->spans.end()) {
      c.Fail(
          "cannot transpose two receives from rank %d that never ran, and "
          "would be in flight together. Give each a tag of its own",
          to.peer);
    }
    if (to.peer != mpi.PROC_NULL) {
      PostOnShadow(c, c.in(), to.peer, header, detached);
    }
  } else {
    CheckOutgoing(c, to);
    if (channel == Channel::kNumbered) {
      Number(*c.matched[0], c.comm->sent, c.in());
    }
    if (last) {
      Extent message(c, c.in());
      c.Check(mpi.Send(c.in().data, message.count, message.type, to.peer,
                       to.tag, c.comm->handle));
    } else if (to.peer != mpi.PROC_NULL) {
      Post(c, c.in(), to.peer, to.tag);
    }
  }
  if (last) Settle(c);
}

void Recv(const Call& c, Channel channel, bool last) {
  const Envelope from = c.envelopes[0];
  if (channel == Channel::kShadow || channel == Channel::kReversed) {
    Header header = ShadowHeader(c, from, channel, c.out());
    *c.matched[0] = from;
    if (from.peer == mpi.PROC_NULL) {
      std::fill_n(c.out().data, c.out().bytes(), 0);
    } else {
      ReceiveOnShadow(c, c.out(), from.peer, header);
    }
  } else {
    CheckIncoming(c, from);
    Extent message(c, c.out());
    Status status;
    int code = mpi.Recv(c.out().data, message.count, message.type, from.peer,
                        from.tag, c.comm->handle, &status);
    Finish(c, from, code, status);
    if (channel == Channel::kNumbered) NumberInOrder(c, *c.matched[0], c.out());
  }
  if (last) Settle(c);
}

void Span(const Call& c, bool opens) {
  const Envelope from = *c.matched[0] = c.envelopes[0];
  if (from.peer == mpi.PROC_NULL) return;
  if (opens) {
    c.comm->spans.emplace_back(from.peer, from.tag);
  } else if (auto span = FindSpan(c, from); span != c.comm->spans.end()) {
    c.comm->spans.erase(span);
  }
}

void Sendrecv(const Call& c) {
  const Envelope to = c.envelopes[0], from = c.envelopes[1];
  CheckOutgoing(c, to);
  CheckIncoming(c, from);
  Extent sent(c, c.in()), received(c, c.out());
  Status status;
  int code = mpi.Sendrecv(c.in().data, sent.count, sent.type, to.peer, to.tag,
                          c.out().data, received.count, received.type,
                          from.peer, from.tag, c.comm->handle, &status);
  Finish(c, from, code, status);
}

}  // namespace jaxmpi
