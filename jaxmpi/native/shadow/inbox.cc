#include "shadow/inbox.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

#include "core/buffer.h"
#include "core/envelope.h"
#include "core/extent.h"
#include "core/poll.h"

namespace jaxmpi {
namespace {

struct Message {
  Header header;
  Buffer buffer;  // The header, then the data.
};

using Address = std::tuple<uint64_t, uint64_t, int, bool>;

Address AddressOf(int source, const Header& header) {
  return {header.id, header.id ? 0 : header.key, source, header.reversed};
}

std::mutex mutex;
// Those of one address stay in the order in which they came.
auto& inbox = *new std::multimap<Address, Message>;

bool TakeInOne(const Call& c, int source) {
  int found = 0;
  Handle handle;
  Status status;
  c.Check(mpi.Improbe(source, static_cast<int>(ShadowTag::kDerivative),
                      mpi.shadow, &found, &handle, &status));
  if (!found) return false;
  int64_t bytes = status.bytes();
  Message message{{}, Buffer(bytes)};
  Extent extent(c, {nullptr, bytes, 1, mpi.BYTE});
  c.Check(mpi.Mrecv(message.buffer.data(), extent.count, extent.type, &handle,
                    &status));
  --shadow_balance;
  std::memcpy(&message.header, message.buffer.data(), sizeof(Header));
  Address address = AddressOf(status.source(), message.header);
  inbox.emplace(address, std::move(message));
  return true;
}

// A tag is ANY_TAG only where a receive was transposed without having run.
auto Find(int source, const Header& wanted) {
  Address address = AddressOf(source, wanted);
  for (auto next = inbox.lower_bound(address);
       next != inbox.end() && next->first == address; ++next) {
    if (TagsMatch(next->second.header.tag, wanted.tag)) return next;
  }
  return inbox.end();
}

}  // namespace

uint64_t ReceiveDerivative(const Call& c, const Array& data, int source,
                           const Header& header) {
  decltype(inbox.extract(inbox.end())) found;
  Poll(mutex, [&] {
    auto message = Find(source, header);
    while (message == inbox.end()) {
      if (!TakeInOne(c, source)) return false;
      message = Find(source, header);
    }
    found = inbox.extract(message);
    return true;
  });
  const Message& message = found.mapped();
  if (message.header.digest == header.digest) {
    std::copy_n(message.buffer.data() + sizeof(Header), data.bytes(),
                data.data);
  }
  return message.header.digest;
}

bool TakeInDerivatives() {
  std::unique_lock lock(mutex, std::try_to_lock);
  bool any = false;
  while (lock && TakeInOne(Call(), mpi.ANY_SOURCE)) any = true;
  return any;
}

std::optional<Unclaimed> UnclaimedDerivative() {
  std::lock_guard lock(mutex);
  if (inbox.empty()) return std::nullopt;
  const auto& [address, message] = *inbox.begin();
  return Unclaimed{std::get<int>(address), message.header};
}

}  // namespace jaxmpi
