#include "checks/watchdog.h"

#include <signal.h>

#include <atomic>
#include <list>
#include <string>

#include "core/envelope.h"
#include "core/periodic_thread.h"
#include "shadow/queues.h"

namespace jaxmpi {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// What one thread is running.
struct ThreadState {
  std::atomic<const Call*> call = nullptr;
  std::atomic<uint64_t> calls = 0;
  // The watchdog's own.
  uint64_t seen = 0;
  Clock::time_point since;
};

namespace {

constexpr auto kPause = 100ms;
constexpr auto kTimeToAnswer = 2s;  // For Python, after Ctrl-C.
constexpr auto kTimeToReport = 2s;  // For the other ranks, after an alarm.

std::mutex mutex;
auto& states = *new std::list<ThreadState>;
PeriodicThread& thread = *new PeriodicThread;
Seconds limit;
std::atomic<bool> interrupted = false;
struct sigaction pythons_action;

ThreadState& MyState() {
  thread_local ThreadState* state = nullptr;
  if (!state) {
    std::lock_guard lock(mutex);
    state = &states.emplace_back();
  }
  return *state;
}

// How long the oldest call has run, or less than 0 if none is running.
Seconds LongestWait(Clock::time_point now) {
  Seconds longest = -1s;
  std::lock_guard lock(mutex);
  for (ThreadState& state : states) {
    bool running = state.call;
    if (uint64_t calls = state.calls; calls != state.seen) {
      state.seen = calls;
      state.since = now;
    }
    if (running) longest = std::max<Seconds>(longest, now - state.since);
  }
  return longest;
}

// Takes the calls from their threads, which then stay where they are.
void ReportCalls(Clock::time_point now, const char* cause) {
  bool any = false;
  std::lock_guard lock(mutex);
  for (ThreadState& state : states) {
    const Call* call = state.call.exchange(nullptr);
    if (!call) continue;
    any = true;
    std::string peers = call->envelopes.empty() ? "all ranks" : "";
    for (const Envelope& envelope : call->envelopes) {
      if (peers == Describe(envelope)) continue;
      peers += (peers.empty() ? "" : " and ") + Describe(envelope);
    }
    call->Report("%s, after waiting %.1f s for %s", cause,
                 Seconds(now - state.since).count(), peers.c_str());
  }
  if (!any) Call().Report("not in a call of jaxmpi's when %s", cause);
}

bool Alarmed() {
  int found = 0;
  Handle message;
  Status status;
  mpi.Improbe(mpi.ANY_SOURCE, kAlarmTag, mpi.shadow, &found, &message, &status);
  return found;
}

// Each rank passes it on, so that it reaches all of them in a few rounds.
void RaiseAlarm() {
  for (int64_t step = 1; step < mpi.world_size; step *= 2) {
    Handle request;
    mpi.Isend(&limit, 0, mpi.BYTE, (mpi.world_rank + step) % mpi.world_size,
              kAlarmTag, mpi.shadow, &request);
  }
}

std::chrono::microseconds Step() {
  auto now = Clock::now();
  Seconds longest = LongestWait(now);
  static auto last_calm = now;
  if (!interrupted) last_calm = now;
  if (longest >= 0s && now - last_calm > kTimeToAnswer) {
    ReportCalls(now, "interrupted");
    EndJob();
  }
  if (limit > 0s && (longest > limit || Alarmed())) {
    ReportCalls(now, "JAXMPI_TIMEOUT ran out");
    RaiseAlarm();
    for (; Clock::now() < now + kTimeToReport; Alarmed()) {  // For progress.
      std::this_thread::sleep_for(10ms);
    }
    EndJob();
  }
  return kPause;
}

}  // namespace

Watched::Watched(const Call& call) : state_(MyState()) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  state_.calls.store(state_.calls.load(kRelaxed) + 1, kRelaxed);
  state_.call.store(&call, std::memory_order_release);
}

Watched::~Watched() {
  if (state_.call.exchange(nullptr)) return;
  while (true) std::this_thread::sleep_for(1s);  // The job is ending.
}

void StartWatchdog(double seconds) {
  limit = Seconds(seconds);
  thread.Start(Step);
}

void StopWatchdog() { thread.Stop(); }

// Goes in front of the handler that Python has just installed.
JAXMPI_EXPORT void jaxmpi_notice_interrupts() {
  sigaction(SIGINT, nullptr, &pythons_action);
  struct sigaction action = pythons_action;
  action.sa_handler = [](int number) {
    interrupted = true;
    pythons_action.sa_handler(number);
  };
  sigaction(SIGINT, &action, nullptr);
}

JAXMPI_EXPORT void jaxmpi_answer_interrupt() { interrupted = false; }

}  // namespace jaxmpi
