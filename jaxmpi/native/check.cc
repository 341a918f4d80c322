#include "check.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "mailbox.h"

bool jaxmpi_checking = false;

namespace jaxmpi {
namespace {

using namespace std::chrono_literals;

std::mutex mutex;
auto& entered = *new std::map<uint64_t, int32_t>;  // By communicator's key.
// The ranks of COMM_WORLD with which we have exchanged messages.
auto& partners = *new std::set<int>;

void TellPartners(const Header& notice) {
  std::unique_lock lock(mutex);
  std::set<int> ranks = partners;
  lock.unlock();
  for (int rank : ranks) PostNotice(rank, notice);
}

bool AllAgree(const Call& c) {
  std::unique_lock lock(mutex);
  int32_t& count = entered[c.comm->key];
  int32_t serial = count = (count + 1u) & INT32_MAX;
  lock.unlock();
  uint64_t hash = 0;
  for (unsigned char letter : c.label.signature()) {
    hash = (hash ^ letter) * 0x100000001b3;
  }
  uint64_t mine[] = {hash, ~hash}, any[2];
  Handle request;
  c.Check(mpi.Iallreduce(mine, any, 2, mpi.UINT64_T, mpi.BOR, c.comm->handle,
                         &request));
  // A partner may be missing because it waits for a derivative from us.
  auto late = std::chrono::steady_clock::now() + 1s;
  for (int done = 0, told = 0; !done; std::this_thread::yield()) {
    Status status;
    c.Check(mpi.Test(&request, &done, &status));
    if (!done && !told && std::chrono::steady_clock::now() > late) {
      TellPartners({c.comm->key, 0, serial, 0, Header::kInCollective, 0});
      told = 1;
    }
  }
  return (any[0] & any[1]) == 0;
}

// Rank 0 prints each different call once, with the ranks that made it.
[[noreturn]] void FailWithEachCall(const Call& c) {
  constexpr size_t kMostRanks = 8;
  using Line = std::array<char, 4096>;
  std::string_view signature = c.label.signature();
  std::string text(signature.substr(0, 1500));
  if (signature.size() > 1500) {
    text += " ... ";
    text += signature.substr(std::max<size_t>(1500, signature.size() - 1500));
  }
  Line mine{};
  (text += ", at ").append(c.label.source()).copy(mine.data(), mine.size() - 1);
  std::vector<Line> lines(c.comm->rank == 0 ? c.comm->size : 0);
  c.Check(mpi.Gather(&mine, sizeof(Line), mpi.BYTE, lines.data(), sizeof(Line),
                     mpi.BYTE, 0, c.comm->handle));
  if (c.comm->rank != 0) {
    std::this_thread::sleep_for(60s);  // Rank 0 ends the job.
    EndJob();
  }
  std::map<std::string, std::vector<int>> callers;
  for (int r = 0; r < c.comm->size; ++r) callers[lines[r].data()].push_back(r);
  std::string report;
  for (int r = 0; r < c.comm->size; ++r) {
    const std::vector<int>& ranks = callers[lines[r].data()];
    if (ranks[0] != r) continue;
    report += ranks.size() > 1 ? "\n  ranks " : "\n  rank ";
    for (size_t i = 0; i < std::min(ranks.size(), kMostRanks); ++i) {
      report += (i ? ", " : "") + std::to_string(ranks[i]);
    }
    if (ranks.size() > kMostRanks) {
      report += " and " + std::to_string(ranks.size() - kMostRanks) + " more";
    }
    (report += ": ") += lines[r].data();
  }
  c.Fail("JAXMPI_CHECK found a mismatch. All ranks must make the same call, "
         "under the same transformations:%s", report.c_str());
}

}  // namespace

void RunChecked(Operation operation, const Call& c) {
  if (!c.label.signature().empty() && !AllAgree(c)) FailWithEachCall(c);
  operation(c);
  // A Sendrecv has a peer to send to, besides the one that it matched.
  const Envelope* envelopes[] = {c.envelopes[0], c.matched};
  for (const Envelope* envelope : envelopes) {
    if (!envelope || envelope->peer < 0) continue;
    std::lock_guard lock(mutex);
    partners.insert(c.comm->world_ranks[envelope->peer]);
    partners.erase(mpi.UNDEFINED);
  }
}

void CompareCounts(const Call& c, const int64_t* sent,
                   const int64_t* expected) {
  std::vector<int64_t> coming(c.comm->size);
  c.Check(mpi.Alltoall(sent, 1, mpi.INT64_T, coming.data(), 1, mpi.INT64_T,
                       c.comm->handle));
  for (int r = 0; r < c.comm->size; ++r) {
    if (coming[r] == expected[r]) continue;
    c.Fail("JAXMPI_CHECK found a mismatch: recvcounts[%d] is %lld, but "
           "sendcounts[%d] on rank %d is %lld",
           r, static_cast<long long>(expected[r]), c.comm->rank, r,
           static_cast<long long>(coming[r]));
  }
}

int32_t CollectivesEntered(const Call& c) {
  std::lock_guard lock(mutex);
  return entered[c.comm->key];
}

void SayGoodbye() { TellPartners({0, 0, 0, 0, Header::kFinished, 0}); }

}  // namespace jaxmpi
