#include "courier.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "mailbox.h"

namespace jaxmpi {
namespace {

constexpr std::chrono::microseconds kBusyPause{200}, kIdlePause{10'000};

std::thread* thread = nullptr;
std::atomic<bool> stopping = false;

void MakeRounds() {
  for (auto pause = kBusyPause; !stopping; std::this_thread::sleep_for(pause)) {
    pause = Deliver() ? kBusyPause : std::min(2 * pause, kIdlePause);
  }
}

}  // namespace

JAXMPI_EXPORT void jaxmpi_start_courier() {
  static std::once_flag once;
  std::call_once(once, [] { thread = new std::thread(MakeRounds); });
}

void StopCourier() {
  stopping = true;
  if (thread) thread->join();
}

}  // namespace jaxmpi
