#include "checks/descriptions.h"

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "shadow/mail.h"

namespace jaxmpi {
namespace {

using namespace std::chrono_literals;

// A digest lies in one of the `kChoices` slots from its own.
constexpr size_t kSlots = 4096, kChoices = 8;

std::mutex mutex;
std::array<std::atomic<uint64_t>, kSlots> digests;
auto& texts = *new std::array<std::string, kSlots>;

std::optional<size_t> SlotWith(uint64_t digest, uint64_t wanted) {
  for (size_t choice = 0; choice < kChoices; ++choice) {
    size_t slot = (digest + choice) % kSlots;
    if (digests[slot].load(std::memory_order_relaxed) == wanted) return slot;
  }
  return std::nullopt;
}

std::string OwnText(uint64_t digest) {
  std::lock_guard lock(mutex);
  auto slot = SlotWith(digest, digest);
  return slot ? texts[*slot] : "";
}

std::string Ask(int rank, uint64_t digest) {
  static std::mutex one_at_a_time;
  std::lock_guard lock(one_at_a_time);
  Letter().Put(digest).Send(rank, ShadowTag::kQuestion);
  auto limit = std::chrono::steady_clock::now() + 3s;
  while (std::chrono::steady_clock::now() < limit) {
    AnswerQuestions();  // That rank may be asking us.
    auto answer = Letter::Receive(ShadowTag::kAnswer);
    if (answer && answer->Take<uint64_t>() == digest) {
      auto text = answer->TakeVector<char>();
      return {text.begin(), text.end()};
    }
    std::this_thread::sleep_for(1ms);
  }
  return "";
}

}  // namespace

void Remember(const Signature& signature) {
  uint64_t digest = signature.digest;
  if (SlotWith(digest, digest)) return;
  static size_t evictions = 0;
  std::lock_guard lock(mutex);
  size_t slot =
      SlotWith(digest, 0).value_or((digest + evictions++ % kChoices) % kSlots);
  texts[slot] = signature.text;
  digests[slot] = digest;
}

std::optional<std::string> Recall(int rank, uint64_t digest) {
  if (rank == mpi.UNDEFINED) return std::nullopt;
  auto text = rank == mpi.world_rank ? OwnText(digest) : Ask(rank, digest);
  return text.empty() ? std::nullopt : std::optional(text);
}

std::string RecallText(int rank, uint64_t digest) {
  return Recall(rank, digest).value_or("a call whose description is lost");
}

void AnswerQuestions() {
  while (auto question = Letter::Receive(ShadowTag::kQuestion)) {
    auto digest = question->Take<uint64_t>();
    std::string text = OwnText(digest);
    Letter()
        .Put(digest)
        .Put(std::vector<char>(text.begin(), text.end()))
        .Send(question->source(), ShadowTag::kAnswer);
  }
}

}  // namespace jaxmpi
