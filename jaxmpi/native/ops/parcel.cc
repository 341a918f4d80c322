#include "ops/parcel.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "checks/descriptions.h"
#include "checks/leftovers.h"
#include "core/envelope.h"

namespace jaxmpi {
namespace {

std::atomic<uint64_t> last_id = 0;

[[noreturn]] void FailAsDifferent(const Call& c, const Signature& expected,
                                  int source, const std::string& found) {
  c.Fail(
      "its message differs from the one that rank %d sent. The two ends must "
      "agree in shapes, dtypes, tree and transformations:\n  expected: %s\n  "
      "sent: %s",
      source, std::string(expected.text).c_str(), found.c_str());
}

// The stamp is whatever came first, which is all that a cut message leaves.
[[noreturn]] void FailInLength(const Call& c, const Signature& expected,
                               int source, long long bytes, Wrapping wrapping,
                               const Receipt& receipt) {
  if (source >= 0 && source < c.comm->size) {
    int sender = c.comm->group->world_ranks[source];
    auto text = Recall(sender, receipt.stamp.digest);
    if (!text && c.comm->is_default) {
      auto label = TakeLabel(c, source, mpi.ANY_TAG);
      if (label) text = Recall(sender, *label);
    }
    if (text) FailAsDifferent(c, expected, source, *text);
  }
  std::string what(expected.text);
  if (receipt.code != 0) {
    // Too little may have come to tell a stamp from data.
    bool unsure = wrapping == Wrapping::kBare && bytes < long{sizeof(Stamp)};
    c.Fail("expected %lld bytes from rank %d, but its message is longer%s: %s",
           bytes, source, unsure ? ", or under differentiation" : "",
           what.c_str());
  }
  long long found = receipt.status.bytes();
  if (wrapping == Wrapping::kStamped && found == bytes) {
    c.Fail("rank %d sent this message outside differentiation. %s", source,
           kSameOnAll);
  }
  c.Fail("expected %lld bytes from rank %d, but its message %s: %lld", bytes,
         source, found < bytes ? "is shorter" : "is longer", found);
}

}  // namespace

Stamp Dispatch(const Call& c, Channel channel, Wrapping wrapping,
               Envelope& to) {
  CheckOutgoing(c, to);
  if (to.peer == mpi.PROC_NULL) return {};
  if (c.comm->is_default) {
    ++default_balance;
  } else {
    sent_elsewhere.store(true, std::memory_order_relaxed);
  }
  if (wrapping == Wrapping::kLabelled) {
    PostAside(BytesOf(c.signature.digest), to.peer, to.tag, mpi.labels);
  }
  if (channel == Channel::kNumbered) SetId(to, ++last_id);
  return {c.signature.digest, IdOf(to)};
}

Parcel::Parcel(const Call& c, const Array& array, Wrapping wrapping)
    : data(&copy_),
      type(mpi.BYTE),
      array_(array),
      stamped_(wrapping == Wrapping::kStamped),
      copied_(stamped_ && array.bytes() < kShortBytes) {
  if (copied_) {
    count = sizeof(Stamp) + array.bytes();
  } else if (stamped_) {
    auto offset = reinterpret_cast<intptr_t>(array.data) -
                  reinterpret_cast<intptr_t>(&copy_);
    std::vector<int> lengths{sizeof(Stamp)};
    std::vector<intptr_t> offsets{0};
    InPieces(array.bytes(), [&](int64_t first, int length) {
      lengths.push_back(length);
      offsets.push_back(offset + first);
    });
    c.Check(mpi.Type_create_hindexed(lengths.size(), lengths.data(),
                                     offsets.data(), mpi.BYTE, &type));
    c.Check(mpi.Type_commit(&type));
    count = 1;
  } else {
    extent_.emplace(c, array);
    data = array.data;
    count = extent_->count;
    type = extent_->type;
  }
}

Parcel::~Parcel() {
  if (stamped_ && !copied_) mpi.Type_free(&type);
}

void Parcel::Pack(const Stamp& stamp) {
  copy_.stamp = stamp;
  if (copied_) std::memcpy(copy_.data, array_.data, array_.bytes());
}

Stamp Parcel::Unpack() {
  if (copied_) std::memcpy(array_.data, copy_.data, array_.bytes());
  if (!stamped_) {
    std::memcpy(&copy_.stamp, array_.data,
                std::min<size_t>(sizeof(Stamp), array_.bytes()));
  }
  return copy_.stamp;
}

Envelope Accept(const Call& c, const Signature& expected, Envelope from,
                Wrapping wrapping, int64_t bytes, Receipt& receipt) {
  int error_class = 0;
  if (receipt.code != 0) mpi.Error_class(receipt.code, &error_class);
  if (error_class != mpi.ERR_TRUNCATE) c.Check(receipt.code);
  if (from.peer == mpi.PROC_NULL) return from;
  Status& status = receipt.status;
  if (from.peer == mpi.ANY_SOURCE) from.peer = status.source();
  from.tag = status.tag();
  bool stamped = wrapping == Wrapping::kStamped;
  if (receipt.code != 0 ||
      status.bytes() != bytes + std::ssize(Prefix(wrapping, receipt.stamp))) {
    FailInLength(c, expected, from.peer, bytes, wrapping, receipt);
  }
  if (c.comm->is_default) --default_balance;
  if (stamped) {
    RequireDigest(c, expected, from.peer, receipt.stamp.digest);
    SetId(from, receipt.stamp.id);
    if (from.status) mpi.Status_set_elements_x(&status, mpi.BYTE, bytes);
  }
  return from;
}

bool MayReceive(const Call& c, const Signature& expected, const Envelope& from,
                Wrapping wrapping, int64_t bytes) {
  if (!mpi.overruns || from.peer == mpi.PROC_NULL) return true;
  int found = 0;
  Receipt receipt;
  Status& status = receipt.status;
  c.Check(mpi.Iprobe(from.peer, from.tag, c.handle(), &found, &status));
  int64_t room = bytes + std::ssize(Prefix(wrapping, receipt.stamp));
  if (!found || status.bytes() <= room) return found;
  std::vector<char> whole(std::max<size_t>(status.bytes(), sizeof(Stamp)));
  Extent extent(c, {whole.data(), status.bytes(), 1, mpi.BYTE});
  c.Check(mpi.Recv(whole.data(), extent.count, extent.type, status.source(),
                   status.tag(), c.handle(), &status));
  std::memcpy(&receipt.stamp, whole.data(), sizeof(Stamp));
  FailInLength(c, expected, status.source(), bytes, wrapping, receipt);
}

std::optional<uint64_t> TakeLabel(const Call& c, int source, int tag) {
  int found = 0;
  Handle handle;
  Status status;
  c.Check(mpi.Improbe(source, tag, mpi.labels, &found, &handle, &status));
  if (!found) return std::nullopt;
  uint64_t digest = 0;
  c.Check(mpi.Mrecv(&digest, sizeof(digest), mpi.BYTE, &handle, &status));
  return digest;
}

void RequireDigest(const Call& c, const Signature& expected, int source,
                   uint64_t digest) {
  if (digest == expected.digest) return;
  int sender = c.comm->group->world_ranks[source];
  FailAsDifferent(c, expected, source, RecallText(sender, digest));
}

}  // namespace jaxmpi
