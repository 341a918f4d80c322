// A thread that does one job again and again.

#ifndef JAXMPI_CORE_PERIODIC_THREAD_H_
#define JAXMPI_CORE_PERIODIC_THREAD_H_

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace jaxmpi {

class PeriodicThread {
 public:
  static constexpr char kName[] = "jaxmpi";

  // `step` returns how long to pause. Only the first call starts a thread.
  void Start(std::chrono::microseconds (*step)()) {
    std::lock_guard lock(mutex_);
    if (stopped_ || thread_.joinable()) return;
    thread_ = std::thread([this, step] {
      pthread_setname_np(pthread_self(), kName);
      for (bool stopped = false; !stopped;) {
        auto pause = step();
        std::unique_lock lock(mutex_);
        stopped = wake_.wait_for(lock, pause, [this] { return stopped_; });
      }
    });
  }

  void Stop() {
    if (std::lock_guard lock(mutex_); true) stopped_ = true;
    wake_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::thread thread_;
  bool stopped_ = false;
};

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_PERIODIC_THREAD_H_
