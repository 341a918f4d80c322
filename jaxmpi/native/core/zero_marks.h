// Lets a backward message say, for each leaf, that every sender's cotangent was
// a symbolic zero. This takes no more bytes or messages.
//
// Such a sender begins the leaf with -0 in each row, and any other never does.
// A sum is -0 only if all of its terms are, so the mark survives a reduction.

#ifndef JAXMPI_CORE_ZERO_MARKS_H_
#define JAXMPI_CORE_ZERO_MARKS_H_

#include <optional>

#include "core/buffer.h"
#include "core/call.h"

namespace jaxmpi {

// Marks the call's operand by `call.live`. If it may not write there, it points
// the call at a copy, which lasts as long as this does.
class MarkedOperand {
 public:
  explicit MarkedOperand(Call& call);
  MarkedOperand(const MarkedOperand&) = delete;

 private:
  std::optional<Buffer> copy_;
  Array array_;
};

// Fills the result of a call that has no sender.
void GiveZeros(const Call& call);

// Removes the marks from the result, and sets `call.heard` by them.
void Unmark(const Call& call);

// An operation that packs its own messages sends the flags themselves, as a
// byte for each leaf. Outside a backward pass there are none.
void PutFlags(const Call& call, const bool* flags, void* to);
void HearFlags(const Call& call, const void* from);

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_ZERO_MARKS_H_
