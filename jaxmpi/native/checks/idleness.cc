#include "checks/idleness.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "core/periodic_thread.h"

namespace jaxmpi {
namespace {

using namespace std::chrono_literals;

auto& helpers = *new std::set<int>;

std::vector<int> Threads() {
  std::vector<int> threads;
  std::error_code none_if_unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(
           "/proc/self/task", none_if_unreadable)) {
    threads.push_back(std::stoi(entry.path().filename()));
  }
  return threads;
}

std::ifstream Open(int thread, const char* file) {
  return std::ifstream("/proc/self/task/" + std::to_string(thread) + file);
}

std::string NameOf(int thread) {
  std::string name;
  std::getline(Open(thread, "/comm"), name);
  return name;
}

std::chrono::nanoseconds CpuTime(int thread) {
  timespec time{};
  // The clock that pthread_getcpuclockid would give.
  clock_gettime(~static_cast<unsigned>(thread) << 3 | 6, &time);
  return std::chrono::seconds(time.tv_sec) +
         std::chrono::nanoseconds(time.tv_nsec);
}

// JAX waits for a result in steps of 0.2 s, to look for Ctrl-C. It does that by
// way of the C library's `syscall`, which no wait of Python's goes through.
bool IsJaxsWait(uintptr_t instruction) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(instruction), &info);
  return info.dli_sname && info.dli_sname == std::string("syscall");
}

bool IsAsleep(int thread) {
  // The format is in proc_pid_syscall(5). It is "running" for one that runs.
  long number = -1;
  uintptr_t arguments[6] = {}, stack = 0, instruction = 0;
  std::ifstream file = Open(thread, "/syscall");
  file >> number >> std::hex;
  for (uintptr_t& argument : arguments) file >> argument;
  if (!(file >> stack >> instruction)) return false;
  // XLA's threads run host callbacks, which may do anything.
  bool helper = helpers.count(thread) && !IsXlasThread(thread);
  if (helper || NameOf(thread).starts_with("cuda")) return true;
  // Another process can release a lock that is not private.
  return number == SYS_futex && (arguments[1] & FUTEX_PRIVATE_FLAG) &&
         (arguments[3] == 0 || IsJaxsWait(instruction));
}

}  // namespace

void NoteHelperThreads(std::span<const int> python_threads) {
  for (int thread : Threads()) helpers.insert(thread);
  for (int thread : python_threads) helpers.erase(thread);
}

bool IsXlasThread(int thread) { return NameOf(thread).starts_with("tf_"); }

bool OthersAreIdle(const std::set<int>& callers) {
  std::vector<int> others = Threads();
  if (others.empty()) return false;
  std::erase_if(others, [&](int thread) {
    return callers.count(thread) || NameOf(thread) == PeriodicThread::kName;
  });
  // Threads that hand work to each other can each be caught asleep.
  static std::chrono::nanoseconds last_total;
  std::chrono::nanoseconds total{};
  for (int thread : others) total += CpuTime(thread);
  if (std::chrono::abs(total - std::exchange(last_total, total)) > 10ms) {
    return false;
  }
  // And one that wakes only to sleep again can be caught awake.
  for (int tries = 0; tries < 5; ++tries, std::this_thread::sleep_for(5ms)) {
    if (std::ranges::all_of(others, IsAsleep)) return true;
  }
  return false;
}

}  // namespace jaxmpi
