#include "checks/running.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "checks/descriptions.h"
#include "core/envelope.h"

namespace jaxmpi {

struct ThreadState {
  std::atomic<const Call*> call = nullptr;
  std::atomic<uint64_t> calls = 0;
  // The watchdog's own.
  uint64_t seen = 0;
  Clock::time_point since;
  Running running;
};

namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

std::mutex mutex;
auto& states = *new std::list<ThreadState>;
const Call borrowed;  // Stands in for a call while it is visited.

class Registration {
 public:
  Registration() {
    std::lock_guard lock(mutex);
    state = states.emplace(states.end());
    state->running.thread = syscall(SYS_gettid);
  }
  ~Registration() {
    if (state->call) return;  // MPI is ending the process, from inside a call.
    std::lock_guard lock(mutex);
    states.erase(state);
  }

  std::list<ThreadState>::iterator state;
};

// Waits until the watchdog has given `old` back.
void Replace(ThreadState& state, const Call* old, const Call* call) {
  for (const Call* found = old; !state.call.compare_exchange_weak(found, call);
       found = old) {
    std::this_thread::yield();
  }
}

// Threads may overwrite each other's, which only spoils a line of a report.
struct Past {
  std::atomic<const char*> handler = nullptr;
  std::atomic<uint64_t> digest = 0;
  std::atomic<Peer> peer{};
};
std::array<Past, 4> last_calls;
std::atomic<uint64_t> calls_noted = 0;

}  // namespace

Watched::Watched(const Call& call)
    : state_([]() -> ThreadState& {
        thread_local Registration registration;
        return *registration.state;
      }()),
      call_(&call) {
  state_.calls.store(state_.calls.load(kRelaxed) + 1, kRelaxed);
  while ((outer_ = state_.call.load(kRelaxed)) == &borrowed) {
    std::this_thread::yield();
  }
  if (outer_) {
    Replace(state_, outer_, call_);
  } else {
    state_.call.store(call_, std::memory_order_release);
  }
}

Watched::~Watched() { Replace(state_, call_, outer_); }

void ForEachCall(const std::function<void(const Call&, Running&)>& visit) {
  static uint64_t serials = 0;
  auto now = Clock::now();
  std::lock_guard lock(mutex);
  for (ThreadState& state : states) {
    const Call* call = state.call;
    if (!call || !state.call.compare_exchange_strong(call, &borrowed)) continue;
    if (uint64_t calls = state.calls; calls != state.seen) {
      state.seen = calls;
      state.since = now;
      state.running = {.thread = state.running.thread, .serial = ++serials};
    }
    state.running.waited = now - state.since;
    visit(*call, state.running);
    state.call = call;
  }
}

std::string DescribeWait(const Call& call) {
  if (call.kind != Call::kMessage) {
    int rank = call.receiving.load().rank;
    return rank == Peer::kNone ? "all ranks" : "peer " + std::to_string(rank);
  }
  std::string text;
  for (Peer peer : {call.sending.load(), call.receiving.load()}) {
    if (peer.rank == Peer::kNone || peer.rank == mpi.PROC_NULL) continue;
    if (peer.tag == Peer::kOnShadow) peer.tag = call.envelopes[0].tag;
    std::string more = Describe(peer.rank, peer.tag);
    if (more != text) text += (text.empty() ? "" : " and ") + more;
  }
  return text.empty() ? "a message to leave" : text;
}

void NoteCall(const char* handler, const Call& call) {
  uint64_t count = calls_noted.load(kRelaxed);
  calls_noted.store(count + 1, kRelaxed);
  Past& past = last_calls[count % last_calls.size()];
  past.handler.store(handler, kRelaxed);
  past.digest.store(call.signature.digest, kRelaxed);
  Peer peer;
  if (!call.envelopes.empty()) {
    peer = {call.envelopes[0].peer, call.envelopes[0].tag};
  }
  past.peer.store(peer, kRelaxed);
}

std::string DescribeLastCalls() {
  std::string lines;
  for (uint64_t i = 0, count = calls_noted; i < last_calls.size(); ++i) {
    const Past& past = last_calls[(count + i) % last_calls.size()];
    if (!past.handler) continue;
    auto text = Recall(mpi.world_rank, past.digest);
    lines += "\n  ";
    if (Peer peer = past.peer; peer.rank != Peer::kNone) {
      lines.append(past.handler).append(" (");
      lines.append(Describe(peer.rank, peer.tag)).append(")");
      if (text) lines.append(" of ").append(*text);
    } else {
      lines += text.value_or(past.handler.load());
    }
  }
  return lines;
}

}  // namespace jaxmpi
