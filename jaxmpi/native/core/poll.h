// Waits by asking again and again.

#ifndef JAXMPI_CORE_POLL_H_
#define JAXMPI_CORE_POLL_H_

#include <cstdint>
#include <mutex>
#include <thread>

#include "mpi/api.h"

namespace jaxmpi {

// Calls `done` until it returns true. MPICH's blocking calls give up the core
// at each try, which doubles the time of a short message.
void Poll(auto done) {
  for (int64_t tries = 0; !done(); ++tries) {
    if (tries > 256) std::this_thread::yield();
  }
}

// The same, under a lock.
void Poll(std::mutex& mutex, auto done) {
  Poll([&] {
    std::lock_guard lock(mutex);
    return done();
  });
}

// As MPI_Wait.
inline int Complete(Handle& request, Status& status) {
  int code = 0, done = 0;
  Poll([&] {
    code = mpi.Test(&request, &done, &status);
    return done || code != 0;
  });
  return code;
}

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_POLL_H_
