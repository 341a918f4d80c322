// What travels on the shadow, a private duplicate of COMM_WORLD, where no
// receive of the user's can match it.

#ifndef JAXMPI_SHADOW_TRAFFIC_H_
#define JAXMPI_SHADOW_TRAFFIC_H_

#include <atomic>
#include <cstdint>

namespace jaxmpi {

enum class ShadowTag {
  kDerivative,
  // The rest is mail between the checks.
  kAlarm,
  kQuestion,
  kAnswer,
  kLedger,
  kTally,
  kRecount,
  kCount,
  kToJudge,
  kFromJudge,
};

// How many messages this rank has sent there, less those that it has taken in.
// Summed over ranks, it tells at exit when nothing more is on its way.
inline std::atomic<int64_t> shadow_balance = 0;

// Precedes the data of a derivative or a replay, and says whose it is.
struct Header {
  uint64_t id;      // Its message's, or 0 if that never ran.
  uint64_t key;     // The communicator's. This and the tag stand in for an id.
  uint64_t digest;  // Of its signature.
  int32_t tag;
  int32_t reversed;  // Whether it goes from the receiver to the sender.
};

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_TRAFFIC_H_
