#include "shadow/progress.h"

#include <algorithm>

#include "core/periodic_thread.h"
#include "shadow/queues.h"

namespace jaxmpi {
namespace {

constexpr std::chrono::microseconds kBusyPause{200}, kIdlePause{10'000};

PeriodicThread& thread = *new PeriodicThread;

std::chrono::microseconds Step() {
  static auto pause = kBusyPause;
  return pause = Progress() ? kBusyPause : std::min(2 * pause, kIdlePause);
}

}  // namespace

JAXMPI_EXPORT void jaxmpi_start_progress() { thread.Start(Step); }

void StopProgress() { thread.Stop(); }

}  // namespace jaxmpi
