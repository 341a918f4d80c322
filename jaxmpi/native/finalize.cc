// What happens as MPI_Finalize begins, when Python may already have gone.

#include <chrono>
#include <thread>

#include "check.h"
#include "courier.h"
#include "mailbox.h"
#include "requests.h"
#include "watchdog.h"

namespace jaxmpi {
namespace {

// Keeps messages moving until every rank is here. What is left then has no
// receiver, so waiting for it would hang.
int Finalize(uintptr_t, int, void*, void*) {
  StopCourier();
  ReportRequests();
  SayGoodbye();
  Call errand = Errand("");
  Handle barrier;
  errand.Check(mpi.Ibarrier(mpi.shadow, &barrier));
  for (int done = 0; !done;) {
    Status status;
    errand.Check(mpi.Test(&barrier, &done, &status));
    if (!Deliver()) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  StopWatchdog();
  AbandonRequests();
  CloseMailbox();
  return 0;
}

}  // namespace

JAXMPI_EXPORT void jaxmpi_await_finalize() {
  Copier never = [](uintptr_t, int, void*, void*, void*, int* copy) {
    return *copy = 0;
  };
  Call errand = Errand("");
  int key = 0;
  errand.Check(mpi.Comm_create_keyval(never, Finalize, &key, nullptr));
  errand.Check(mpi.Comm_set_attr(mpi.COMM_SELF, key, nullptr));
}

}  // namespace jaxmpi
