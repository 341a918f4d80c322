#include "checks/watchdog.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "checks/descriptions.h"
#include "checks/idleness.h"
#include "checks/judge.h"
#include "checks/ledger.h"
#include "checks/running.h"
#include "checks/tallies.h"
#include "core/periodic_thread.h"
#include "shadow/mail.h"
#include "shadow/progress.h"

std::atomic<double> jaxmpi_notice_seconds = 300;

namespace jaxmpi {
namespace {

using namespace std::chrono_literals;

constexpr auto kPause = 100ms;
constexpr auto kTimeToAnswer = 2s;  // For Python, after Ctrl-C.
constexpr auto kTimeToReport = 2s;  // For the other ranks, after an alarm.

enum class Alarm { kTimeout, kDeadlock };

PeriodicThread& thread = *new PeriodicThread;
Seconds limit;
RequestLister list_requests;
std::atomic<bool> interrupted = false;
struct sigaction pythons_action;

void ReportWait(const Call& call, const Running& running, const char* cause,
                const std::string& more) {
  std::string what(call.signature.text);
  call.Report("%s, after waiting %.1f s for %s%s%s", cause,
              running.waited.count(), DescribeWait(call).c_str(),
              what.empty() ? "" : (": " + what).c_str(), more.c_str());
}

// Says where this rank is.
void ReportCalls(const char* cause) {
  std::string last = DescribeLastCalls();
  if (!last.empty()) last = ". Its last calls were:" + last;
  int calls = 0;
  bool finished = false;
  ForEachCall([&](const Call& call, Running& running) {
    if (call.kind == Call::kFinalize) {
      finished = true;
    } else {
      ReportWait(call, running, cause, calls++ ? "" : last);
    }
  });
  if (!calls) {
    Call().Report("%s when %s%s",
                  finished ? "had finished" : "not in a call of jaxmpi's",
                  cause, last.c_str());
  }
}

bool HoldsXlasThread() {
  bool holds = false;
  ForEachCall([&](const Call&, Running& running) {
    holds |= IsXlasThread(running.thread);
  });
  return holds;
}

// Each rank passes an alarm on, so that it reaches all of them in a few rounds.
[[noreturn]] void Raise(Alarm alarm) {
  bool deadlock = alarm == Alarm::kDeadlock;
  ReportCalls(deadlock ? "a deadlock was found" : "JAXMPI_TIMEOUT ran out");
  if (HoldsXlasThread()) {
    Call().Report(
        "a waiting call holds one of XLA's threads, of which there is one for "
        "each core. If several threads of yours communicate, set PJRT_NPROC to "
        "more than their number");
  }
  for (int64_t step = 1; step < mpi.world_size; step *= 2) {
    Letter().Put(alarm).Send((mpi.world_rank + step) % mpi.world_size,
                             ShadowTag::kAlarm);
  }
  for (auto end = Clock::now() + kTimeToReport; Clock::now() < end;) {
    Progress();
    std::this_thread::sleep_for(10ms);
  }
  EndJob();
}

void WatchTheClock() {
  auto now = Clock::now();
  bool waiting = false, timed_out = false;
  ForEachCall([&](const Call& call, Running& running) {
    if (call.kind == Call::kFinalize) return;
    waiting = true;
    if (call.foreign) return;
    timed_out |= limit > 0s && running.waited > limit;
    if (!running.announced && running.waited.count() > jaxmpi_notice_seconds) {
      running.announced = true;
      ReportWait(call, running, "goes on waiting", "");
    }
  });
  static auto last_calm = now;
  if (!interrupted) last_calm = now;
  if (waiting && now - last_calm > kTimeToAnswer) {
    ReportCalls("interrupted");
    EndJob();
  }
  if (timed_out) Raise(Alarm::kTimeout);
}

// MPICH takes some faults for fatal, whatever the error handler. It then has
// each rank of the communicator exit, from whichever thread is in MPI.
void SayLastWords() {
  char name[16] = "";
  pthread_getname_np(pthread_self(), name, sizeof(name));
  bool in_mpi = name == std::string(PeriodicThread::kName);
  ForEachCall([&](const Call& call, Running& running) {
    in_mpi |= running.thread == syscall(SYS_gettid) && !call.foreign;
  });
  if (!in_mpi || JobIsEnding()) return;
  ReportCalls("MPI ended the job");
  std::this_thread::sleep_for(500ms);  // The launcher would kill the others.
}

std::chrono::microseconds Step() {
  if (auto letter = Letter::Receive(ShadowTag::kAlarm)) {
    Raise(letter->Take<Alarm>());
  }
  WatchTheClock();
  Progress();
  AnswerQuestions();
  SendEntries();
  SendTallies();
  CompareEntries();
  CompareTallies();
  Recount();
  ReportStalls(list_requests);
  if (auto verdict = mpi.world_rank == kJudge ? Judge() : std::nullopt) {
    Call().Report("deadlock: %s", verdict->c_str());
    Raise(Alarm::kDeadlock);
  }
  return kPause;
}

}  // namespace

void StartWatchdog(double seconds, RequestLister lister) {
  limit = Seconds(seconds);
  list_requests = lister;
  std::atexit(SayLastWords);
  thread.Start(Step);
}

void StopWatchdog() { thread.Stop(); }

void StandInForWatchdog() {
  static auto due = Clock::now() + kPause;
  if (Clock::now() < due) return;
  auto pause = Step();
  due = Clock::now() + pause;
}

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
