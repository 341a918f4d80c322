// Sends that do not block, and the shadow communicator.
//
// Point-to-point derivatives and replays travel on the shadow, a private
// duplicate of COMM_WORLD, so that no receive of the user's can match one. A
// header says which of the user's messages each belongs to.

#ifndef JAXMPI_SHADOW_QUEUES_H_
#define JAXMPI_SHADOW_QUEUES_H_

#include <cstdint>

#include "core/call.h"

namespace jaxmpi {

enum ShadowTag { kMessageTag, kAlarmTag };

inline constexpr char kSameOnAll[] =
    "All ranks must apply the same transformations";

struct Header {
  enum Kind : int32_t {
    kForward,
    kReversed,  // From the receiver to the sender.
    // Notices, which say that nothing more will come.
    kInCollective,  // Until we too enter collective number `serial`.
    kFinished,
  };

  uint64_t key;  // The communicator's.
  int32_t tag;
  int32_t serial;
  int32_t mark;
  Kind kind;
  int64_t bytes;

  bool is_notice() const { return kind >= kInCollective; }
};

// Starts to send a copy of `data` on the call's own communicator. A copy,
// because XLA reuses the operand as soon as the handler returns.
void Post(const Call& call, const Array& data, int dest, int tag);

// Starts to send the header and a copy of `data` on the shadow. `Settle`
// does not wait for one that is `detached`.
void PostOnShadow(const Call& call, const Array& data, int dest,
                  const Header& header, bool detached);

// Starts to send a header alone, to a rank of COMM_WORLD.
void PostNotice(int world_dest, const Header& notice);

// While a call waits for rank `source`, this is shown each notice from there.
// It returns whether the notice is used up.
using NoticeReader = bool (*)(const Call& call, int source,
                              const Header& notice);
void SetNoticeReader(NoticeReader reader);

// Waits for the first message on the shadow that has this header, and puts it
// in `data`. Others are kept until they are asked for.
void ReceiveOnShadow(const Call& call, const Array& data, int source,
                     const Header& header);

// Waits until all that was posted for the call's communicator has left. It
// takes in messages from the shadow meanwhile, as the peer may be waiting in
// the same way.
void Settle(const Call& call);

// Moves messages on without waiting. Returns whether any was under way.
bool Progress();

// Gives up the sends. Reports a derivative that came and was never asked for,
// and returns whether there was one.
bool CloseQueues();

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_QUEUES_H_
