#include "checks/tallies.h"

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "checks/descriptions.h"
#include "checks/ledger.h"
#include "core/hash.h"
#include "shadow/mail.h"

namespace jaxmpi {
namespace {

using namespace std::chrono_literals;

// A call that mpi4py makes on some rank never gets all of its residues.
constexpr size_t kMostHeld = 1 << 18;

using CallId = std::pair<int64_t, uint64_t>;  // Its number, and the key.

struct Residue {
  int64_t number;
  uint64_t key;
  uint64_t value;
  uint64_t table;   // The digest under which the rank remembers its blocks.
  uint64_t digest;  // The call's.
  int32_t size;
  int32_t world_rank;
};

// What one rank has to do with another.
struct Block {
  int64_t sent, expected, world_rank;
};

std::mutex mutex;
auto& unsent = *new std::map<int, std::vector<Residue>>;  // By destination.

// On rank 0: those of the calls for which some are missing.
auto& held = *new std::map<CallId, std::vector<Residue>>;
size_t count_held = 0;

[[noreturn]] void AskForRecount(const std::vector<Residue>& residues) {
  for (const Residue& residue : residues) {
    Letter().Put(residue).Send(residue.world_rank, ShadowTag::kRecount);
  }
  for (int i = 0; i < 300; ++i, std::this_thread::sleep_for(10ms)) {
    AnswerQuestions();
    Recount();
  }
  const Residue& first = residues.front();
  Call().Fail("ranks differ in the counts of collective %lld: %s",
              static_cast<long long>(first.number),
              RecallText(first.world_rank, first.digest).c_str());
}

void Hold(const Residue& residue) {
  CallId id{residue.number, residue.key};
  std::vector<Residue>& residues = held[id];
  residues.push_back(residue);
  ++count_held;
  if (std::ssize(residues) == residue.size) {
    uint64_t sum = 0;
    for (const Residue& each : residues) sum += each.value;
    if (sum != 0) AskForRecount(residues);
    count_held -= residues.size();
    held.erase(id);
  }
  for (; count_held > kMostHeld; held.erase(held.begin())) {
    count_held -= held.begin()->second.size();
  }
}

}  // namespace

void Tally(const Call& c, std::span<const int64_t> sent,
           std::span<const int64_t> expected) {
  const Group& group = *c.comm->group;
  int root = group.world_ranks[0];
  if (root == mpi.UNDEFINED || IsAmbiguous(*c.comm->ledger)) return;
  thread_local std::vector<Block> blocks;
  blocks.resize(group.size());
  uint64_t value = 0, table = Mix(group.key, group.rank);
  for (uint64_t r = 0, me = group.rank; r < blocks.size(); ++r) {
    blocks[r] = {sent[r], expected[r], group.world_ranks[r]};
    value +=
        Mix(Mix(me, r << 32), sent[r]) - Mix(Mix(r, me << 32), expected[r]);
    table = Mix(table, sent[r] << 32 | expected[r]);
  }
  Remember({table,
            {reinterpret_cast<const char*>(blocks.data()),
             blocks.size() * sizeof(Block)}});
  std::lock_guard lock(mutex);
  unsent[root].push_back({c.number, group.key, value, table, c.signature.digest,
                          group.size(), mpi.world_rank});
}

void SendTallies() {
  std::map<int, std::vector<Residue>> residues;
  if (std::lock_guard lock(mutex); true) residues.swap(unsent);
  for (auto& [root, some] : residues) {
    Letter().Put(some).Send(root, ShadowTag::kTally);
  }
}

void CompareTallies() {
  while (auto letter = Letter::Receive(ShadowTag::kTally)) {
    for (const Residue& residue : letter->TakeVector<Residue>()) Hold(residue);
  }
}

void Recount() {
  static std::optional<Residue> call;  // The job ends, so one is enough.
  static auto& blocks = *new std::vector<Block>;
  static int64_t me = 0;
  if (!call) {
    auto letter = Letter::Receive(ShadowTag::kRecount);
    if (!letter) return;
    call = letter->Take<Residue>();
    auto table = Recall(mpi.world_rank, call->table);
    if (!table) return;
    blocks.resize(call->size);
    std::memcpy(blocks.data(), table->data(), table->size());
    while (blocks[me].world_rank != mpi.world_rank) ++me;
    for (const Block& block : blocks) {
      Letter()
          .Put(*call)
          .Put(me)
          .Put(block.sent)
          .Send(block.world_rank, ShadowTag::kCount);
    }
  }
  while (auto letter = Letter::Receive(ShadowTag::kCount)) {
    auto theirs = letter->Take<Residue>();
    long long from = letter->Take<int64_t>(), sent = letter->Take<int64_t>();
    if (blocks.empty() || theirs.key != call->key ||
        theirs.number != call->number || sent == blocks[from].expected) {
      continue;
    }
    Call().Fail(
        "ranks differ in the counts of collective %lld, %s: recvcounts[%lld] "
        "on rank %lld is %lld, but sendcounts[%lld] on rank %lld is %lld",
        static_cast<long long>(call->number),
        RecallText(mpi.world_rank, call->digest).c_str(), from,
        static_cast<long long>(me),
        static_cast<long long>(blocks[from].expected),
        static_cast<long long>(me), from, sent);
  }
}

}  // namespace jaxmpi
