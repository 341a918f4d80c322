#include "shadow/mail.h"

#include "core/call.h"
#include "shadow/outbox.h"

namespace jaxmpi {

void Letter::Send(int dest, ShadowTag tag) const {
  ++shadow_balance;
  PostAside(bytes_, dest, static_cast<int>(tag), mpi.shadow);
}

std::optional<Letter> Letter::Receive(ShadowTag tag) {
  Call own;
  int found = 0;
  Handle handle;
  Status status;
  own.Check(mpi.Improbe(mpi.ANY_SOURCE, static_cast<int>(tag), mpi.shadow,
                        &found, &handle, &status));
  if (!found) return std::nullopt;
  Letter letter;
  letter.source_ = status.source();
  letter.bytes_.resize(status.bytes());
  own.Check(mpi.Mrecv(letter.bytes_.data(), letter.bytes_.size(), mpi.BYTE,
                      &handle, &status));
  --shadow_balance;
  return letter;
}

}  // namespace jaxmpi
