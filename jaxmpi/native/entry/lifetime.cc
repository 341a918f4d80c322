// What starts at import, and how it ends as MPI_Finalize begins. Python may
// already have gone by then.

#include <chrono>
#include <thread>

#include "checks/agreement.h"
#include "checks/descriptions.h"
#include "checks/idleness.h"
#include "checks/ledger.h"
#include "checks/leftovers.h"
#include "checks/running.h"
#include "checks/tallies.h"
#include "checks/watchdog.h"
#include "entry/communicators.h"
#include "ops/requests.h"
#include "shadow/mail.h"
#include "shadow/outbox.h"
#include "shadow/progress.h"

namespace jaxmpi {

// MPICH drops its locks as MPI_Finalize begins, so Python calls this before.
JAXMPI_EXPORT void jaxmpi_stop_threads() {
  StopProgress();
  StopWatchdog();
}

namespace {

using namespace std::chrono_literals;

// Keeps messages moving, and calls `meanwhile`, until the request is complete.
void Await(Handle request, void (*meanwhile)()) {
  for (int done = 0;;) {
    Status status;
    Call().Check(mpi.Test(&request, &done, &status));
    if (done) return;
    meanwhile();
    if (!Progress()) std::this_thread::sleep_for(200us);
  }
}

void AwaitAllRanks(void (*meanwhile)()) {
  Handle barrier;
  Call().Check(mpi.Ibarrier(mpi.shadow, &barrier));
  Await(barrier, meanwhile);
}

// For a rank that has found a fault, and needs our help to name it.
void Assist() {
  AnswerQuestions();
  Recount();
}

struct Totals {
  int64_t on_shadow, on_default, elsewhere;
};

// Takes in all that is on its way on the shadow, and sums over ranks.
Totals Drain() {
  for (Totals totals;;) {
    Progress();
    CompareEntries();
    CompareTallies();
    Assist();
    for (ShadowTag tag : {ShadowTag::kToJudge, ShadowTag::kFromJudge}) {
      while (Letter::Receive(tag)) continue;
    }
    if (Letter::Receive(ShadowTag::kAlarm)) EndJob();
    Totals mine{shadow_balance, default_balance, sent_elsewhere};
    Handle sum;
    Call().Check(mpi.Iallreduce(&mine, &totals, 3, mpi.INT64_T, mpi.SUM,
                                mpi.shadow, &sum));
    Await(sum, Assist);
    if (totals.on_shadow == 0) return totals;
  }
}

// Returns whether it reported anything.
bool ReportMessages(const Totals& totals) {
  // A message on the default communicator is known to exist, but may be late.
  auto limit = Clock::now() + (totals.on_default > 0 ? 3s : 0s);
  do {
    for (auto& comm : LiveCommunicators()) NoteUnreceived(*comm);
    if (ReportUnreceived(totals.elsewhere > 0)) return true;
    Assist();
  } while (Clock::now() < limit);
  if (totals.on_default <= 0) return false;
  Call().Report("a send on the default communicator was never received");
  return true;
}

// Nothing ends the job for what is left over until every rank is here, so each
// first does all of its own work.
int Finalize(uintptr_t, int, void*, void*) {
  jaxmpi_stop_threads();  // C code may have called MPI_Finalize.
  bool unwaited = ReportRequests();
  Call finalize{.kind = Call::kFinalize};
  Watched watched(finalize);
  AwaitAllRanks(StandInForWatchdog);
  SendEntries();
  SendTallies();
  Totals totals = Drain();
  CompareLastEntries();
  if (unwaited || ReportUnclaimed() || ReportMessages(totals)) EndJob();
  for (auto& comm : LiveCommunicators()) comm->freed = true;
  AwaitAllRanks(Assist);
  AbandonOutbox();
  return 0;
}

}  // namespace

JAXMPI_EXPORT void jaxmpi_start(bool check, double timeout,
                                const int* python_threads, int count) {
  Copier never = [](uintptr_t, int, void*, void*, void*, int* copy) {
    return *copy = 0;
  };
  Call own;
  int key = 0;
  own.Check(mpi.Comm_create_keyval(never, Finalize, &key, nullptr));
  own.Check(mpi.Comm_set_attr(mpi.COMM_SELF, key, nullptr));
  checking = check;
  NoteHelperThreads({python_threads, static_cast<size_t>(count)});
  StartWatchdog(timeout, ListRequests);
}

}  // namespace jaxmpi
