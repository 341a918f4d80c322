// Waits for something that other threads share.

#ifndef JAXMPI_CORE_POLL_H_
#define JAXMPI_CORE_POLL_H_

#include <cstdint>
#include <mutex>
#include <thread>

namespace jaxmpi {

// Calls `done`, under the lock, until it returns true.
template <typename F>
void Poll(std::mutex& mutex, F done) {
  for (int64_t tries = 0;; ++tries) {
    if (std::lock_guard lock(mutex); done()) return;
    if (tries > 256) std::this_thread::yield();
  }
}

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_POLL_H_
