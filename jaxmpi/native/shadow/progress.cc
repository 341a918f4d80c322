#include "shadow/progress.h"

#include <algorithm>

#include "core/periodic_thread.h"
#include "shadow/inbox.h"
#include "shadow/outbox.h"
#include "shadow/wildcards.h"

namespace jaxmpi {
namespace {

constexpr std::chrono::microseconds kBusyPause{200}, kIdlePause{10'000};

PeriodicThread& thread = *new PeriodicThread;

std::chrono::microseconds Step() {
  static auto pause = kBusyPause;
  return pause = Progress() ? kBusyPause : std::min(2 * pause, kIdlePause);
}

}  // namespace

bool Progress() {
  bool sending = SweepOutbox();
  bool matched = MatchHeld();
  return TakeInDerivatives() || sending || matched;
}

void StartProgress() { thread.Start(Step); }

void StopProgress() { thread.Stop(); }

}  // namespace jaxmpi
