// Rank 0's part in finding a deadlock. Its work grows with the number of ranks.
//
// A rank says when it stalls, and when it goes on. If stalls that have lasted
// hold a wait that can never end, the judge asks those ranks once more. Only
// the ones that answer count, so one that is stopped or cut off is no cause.

#ifndef JAXMPI_CHECKS_JUDGE_H_
#define JAXMPI_CHECKS_JUDGE_H_

#include <atomic>
#include <optional>
#include <string>

#include "checks/running.h"

// How long a call waits before it counts as stalled. A stall must then last as
// long again. Tests lower it.
JAXMPI_EXPORT std::atomic<double> jaxmpi_patience_seconds;

namespace jaxmpi {

inline constexpr int kJudge = 0;

// What a letter to or from the judge begins with.
enum class Topic { kStalled, kGoneOn, kStillThere, kMembers };

// Reads the ranks' letters. Returns who waits for whom, if that is a deadlock.
std::optional<std::string> Judge();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_JUDGE_H_
