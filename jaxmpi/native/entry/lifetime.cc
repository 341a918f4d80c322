// What starts at import, and how it ends as MPI_Finalize begins. Python may
// already have gone by then.

#include <chrono>
#include <thread>

#include "checks/agreement.h"
#include "checks/watchdog.h"
#include "ops/requests.h"
#include "shadow/progress.h"
#include "shadow/queues.h"

namespace jaxmpi {
namespace {

// Keeps messages moving until every rank is here. What is left then has no
// receiver, so waiting for it would hang.
int Finalize(uintptr_t, int, void*, void*) {
  StopProgress();
  ReportRequests();
  SayGoodbye();
  Call own;
  Handle barrier;
  own.Check(mpi.Ibarrier(mpi.shadow, &barrier));
  for (int done = 0; !done;) {
    Status status;
    own.Check(mpi.Test(&barrier, &done, &status));
    if (!Progress()) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  StopWatchdog();
  AbandonRequests();
  if (CloseQueues() && checking) EndJob();
  return 0;
}

}  // namespace

JAXMPI_EXPORT void jaxmpi_start(bool check, double timeout) {
  Copier never = [](uintptr_t, int, void*, void*, void*, int* copy) {
    return *copy = 0;
  };
  Call own;
  int key = 0;
  own.Check(mpi.Comm_create_keyval(never, Finalize, &key, nullptr));
  own.Check(mpi.Comm_set_attr(mpi.COMM_SELF, key, nullptr));
  if (check) StartChecking();
  StartWatchdog(timeout);
}

}  // namespace jaxmpi
