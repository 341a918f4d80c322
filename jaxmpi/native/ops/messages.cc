// Blocking messages between two ranks.

#include <algorithm>

#include "core/envelope.h"
#include "core/poll.h"
#include "core/status.h"
#include "ops/nonblocking.h"
#include "ops/operations.h"
#include "ops/parcel.h"
#include "ops/requests.h"
#include "ops/shadow_messages.h"
#include "shadow/outbox.h"
#include "shadow/progress.h"
#include "shadow/wildcards.h"

namespace jaxmpi {
namespace {

bool OnShadow(Channel channel) {
  return channel == Channel::kShadow || channel == Channel::kReversed;
}

void Finish(const Call& c, const Signature& expected, const Envelope& from,
            Wrapping wrapping, Parcel& parcel, Receipt& receipt,
            uint64_t posted_before) {
  receipt.stamp = parcel.Unpack();
  Envelope& matched = *c.matched[0] =
      Accept(c, expected, from, wrapping, c.out().bytes(), receipt);
  if (from.peer == mpi.PROC_NULL) {
    std::fill_n(c.out().data, c.out().bytes(), 0);
    // MPICH 4.0 gives the standard's status only for a blocking receive.
    if (from.status) {
      c.Check(mpi.Recv(nullptr, 0, mpi.BYTE, from.peer, from.tag, c.handle(),
                       &receipt.status));
    }
  } else if (wrapping == Wrapping::kLabelled) {
    RequireDigest(c, expected, matched.peer,
                  LabelInOrder(c, matched, posted_before));
  }
  if (c.role != Role::kReplay) FillStatus(from.status, receipt.status);
}

void EndRun(const Call& c) {
  if (Settle(c)) StartProgress();
}

}  // namespace

void Send(const Call& c, Channel channel, bool last, bool detached) {
  Envelope& to = *c.matched[0] = c.envelopes[0];
  if (OnShadow(channel)) {
    SendOnShadow(c, channel, to, detached);
  } else {
    Wrapping wrapping = WrappingOf(c, channel, c.in().bytes());
    Stamp stamp = Dispatch(c, channel, wrapping, to);
    if (last) {
      Parcel parcel(c, c.in(), wrapping);
      parcel.Pack(stamp);
      Awaiting awaiting(c.sending, to.peer, to.tag);
      c.Check(mpi.Send(parcel.data, parcel.count, parcel.type, to.peer, to.tag,
                       c.handle()));
    } else if (to.peer != mpi.PROC_NULL) {
      Post(c, Prefix(wrapping, stamp), c.in(), to.peer, to.tag);
    }
  }
  if (last) EndRun(c);
}

void Recv(const Call& c, Channel channel, bool last) {
  const Envelope from = c.envelopes[0];
  if (OnShadow(channel)) {
    *c.matched[0] = from;
    ReceiveOnShadow(c, channel, from);
  } else {
    CheckIncoming(c, from);
    Wrapping wrapping = WrappingOf(c, channel, c.out().bytes());
    Parcel parcel(c, c.out(), wrapping);
    Receipt receipt;
    uint64_t posted = RequestsPosted();
    Awaiting awaiting(c.receiving, from.peer, from.tag);
    Handle request;
    Poll([&] {
      return MayReceive(c, c.signature, from, wrapping, c.out().bytes()) &&
             TryToPost(c, parcel.data, parcel.count, parcel.type, from,
                       request);
    });
    receipt.code = Complete(request, receipt.status);
    Finish(c, c.signature, from, wrapping, parcel, receipt, posted);
  }
  if (last) EndRun(c);
}

void Sendrecv(const Call& c, Text second_signature, int64_t second_digest) {
  Envelope to = c.envelopes[0];
  const Envelope from = c.envelopes[1];
  CheckIncoming(c, from);
  Wrapping outward = WrappingOf(c, Channel::kPlain, c.in().bytes());
  Wrapping inward = WrappingOf(c, Channel::kPlain, c.out().bytes());
  Parcel out(c, c.in(), outward), in(c, c.out(), inward);
  out.Pack(Dispatch(c, Channel::kPlain, outward, to));
  Signature expected{static_cast<uint64_t>(second_digest), second_signature};
  Receipt receipt;
  uint64_t posted = RequestsPosted();
  Awaiting sending(c.sending, to.peer, to.tag);
  Awaiting receiving(c.receiving, from.peer, from.tag);
  // The watchdog must know which half is still under way.
  Handle receive, send;
  c.Check(mpi.Isend(out.data, out.count, out.type, to.peer, to.tag, c.handle(),
                    &send));
  bool listening = false;
  int sent = 0, received = 0;
  Poll([&] {
    if (!listening && MayReceive(c, expected, from, inward, c.out().bytes())) {
      listening = TryToPost(c, in.data, in.count, in.type, from, receive);
    }
    Status ignored;
    if (!sent) c.Check(mpi.Test(&send, &sent, &ignored));
    if (sent) sending.End();
    if (listening && !received) {
      receipt.code = mpi.Test(&receive, &received, &receipt.status);
      if (!received && receipt.code == 0) return false;
      Finish(c, expected, from, inward, in, receipt, posted);
      receiving.End();
    }
    return sent && received;
  });
}

}  // namespace jaxmpi
