// How a message between two ranks says what it is.
//
// A stamp goes before the data of a message that is differentiated, and of a
// short one on the default communicator. A long one there goes as it is, as MPI
// moves one block fastest, and its digest goes ahead of it as a label, on a
// communicator of their own. Any other message may meet mpi4py, and is bare.

#ifndef JAXMPI_OPS_PARCEL_H_
#define JAXMPI_OPS_PARCEL_H_

#include <cstdint>
#include <optional>

#include "core/call.h"
#include "core/extent.h"
#include "shadow/outbox.h"

namespace jaxmpi {

enum class Wrapping { kBare, kStamped, kLabelled };

inline constexpr int64_t kShortBytes = 16 << 10;

inline Wrapping WrappingOf(const Call& call, Channel channel, int64_t bytes) {
  if (channel == Channel::kNumbered) return Wrapping::kStamped;
  if (!call.comm->is_default) return Wrapping::kBare;
  return bytes < kShortBytes ? Wrapping::kStamped : Wrapping::kLabelled;
}

struct Stamp {
  uint64_t digest = 0;
  uint64_t id = 0;
};

// What goes before the data.
inline Bytes Prefix(Wrapping wrapping, const Stamp& stamp) {
  return wrapping == Wrapping::kStamped ? BytesOf(stamp) : Bytes();
}

// Does all that comes before a send, and gives `to` its id if it is to have
// one. The call's signature is the message's.
Stamp Dispatch(const Call& call, Channel channel, Wrapping wrapping,
               Envelope& to);

// An array with its stamp, if it has one, as the arguments of a blocking call.
class Parcel {
 public:
  Parcel(const Call& call, const Array& array, Wrapping wrapping);
  Parcel(const Parcel&) = delete;
  ~Parcel();

  void Pack(const Stamp& stamp);
  Stamp Unpack();

  void* data;
  int count;
  Handle type;

 private:
  const Array& array_;
  bool stamped_, copied_;
  std::optional<Extent> extent_;
  struct {
    Stamp stamp;
    char data[kShortBytes];
  } copy_;
};

// What MPI said of a receive, and what came before its data.
struct Receipt {
  int code = 0;
  Status status{};
  Stamp stamp{};
};

// Fails unless a receive of `bytes` got the message that `expected` describes.
// Returns what it matched, and takes the stamp out of the status's count.
Envelope Accept(const Call& call, const Signature& expected, Envelope from,
                Wrapping wrapping, int64_t bytes, Receipt& receipt);

// Whether a receive of `bytes` may be posted yet. Open MPI 5.0 writes all of a
// long message past the end of a short buffer before it reports the truncation.
// So there this waits for the message, and fails if it is too long.
bool MayReceive(const Call& call, const Signature& expected,
                const Envelope& from, Wrapping wrapping, int64_t bytes);

// The next label from there, if it has come.
std::optional<uint64_t> TakeLabel(const Call& call, int source, int tag);

// Fails unless a message from rank `source` has the digest that was expected.
void RequireDigest(const Call& call, const Signature& expected, int source,
                   uint64_t digest);

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_PARCEL_H_
