#include "courier.h"

#include <algorithm>

#include "mailbox.h"
#include "rounds.h"

namespace jaxmpi {
namespace {

constexpr std::chrono::microseconds kBusyPause{200}, kIdlePause{10'000};

Rounds& rounds = *new Rounds;

std::chrono::microseconds Round() {
  static auto pause = kBusyPause;
  return pause = Deliver() ? kBusyPause : std::min(2 * pause, kIdlePause);
}

}  // namespace

JAXMPI_EXPORT void jaxmpi_start_courier() { rounds.Start(Round); }

void StopCourier() { rounds.Stop(); }

}  // namespace jaxmpi
