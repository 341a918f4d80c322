// The derivatives and replays of messages between two ranks.

#ifndef JAXMPI_OPS_SHADOW_MESSAGES_H_
#define JAXMPI_OPS_SHADOW_MESSAGES_H_

#include "core/call.h"

namespace jaxmpi {

// The envelope is that of the user's message.
void SendOnShadow(const Call& call, Channel channel, const Envelope& to,
                  bool detached);
void ReceiveOnShadow(const Call& call, Channel channel, const Envelope& from);

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_SHADOW_MESSAGES_H_
