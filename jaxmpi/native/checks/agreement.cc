#include "checks/agreement.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "shadow/queues.h"

namespace jaxmpi {

bool checking = false;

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
  for (unsigned char byte : c.label.signature) {
    hash = (hash ^ byte) * 0x100000001b3;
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
  std::string_view signature = c.label.signature;
  std::string text(signature.substr(0, 1500));
  if (signature.size() > 1500) {
    text += " ... ";
    text += signature.substr(std::max<size_t>(1500, signature.size() - 1500));
  }
  Line mine{};
  (text += ", at ").append(c.label.source).copy(mine.data(), mine.size() - 1);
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
  c.Fail(
      "JAXMPI_CHECK found a mismatch. All ranks must make the same call, "
      "under the same transformations:%s",
      report.c_str());
}

int32_t CollectivesEntered(const Call& c) {
  std::lock_guard lock(mutex);
  return entered[c.comm->key];
}

// Fails if rank `source` has given notice that it will send no derivative.
bool ReadNotice(const Call& c, int source, const Header& notice) {
  bool finished = notice.kind == Header::kFinished;
  if (!finished && notice.key != c.comm->key) return false;
  if (finished || notice.serial > CollectivesEntered(c)) {
    c.Fail(
        "JAXMPI_CHECK found a mismatch: rank %d has %s without sending "
        "this derivative. %s",
        source, finished ? "finished" : "gone on to a collective", kSameOnAll);
  }
  return true;
}

void NotePartner(const Call& c, int peer) {
  if (peer < 0 || peer >= c.comm->size) return;
  if (c.comm->world_ranks[peer] == mpi.UNDEFINED) return;
  std::lock_guard lock(mutex);
  partners.insert(c.comm->world_ranks[peer]);
}

}  // namespace

void StartChecking() {
  checking = true;
  SetNoticeReader(ReadNotice);
}

void CompareSignatures(const Call& c) {
  if (!c.label.signature.empty() && !AllAgree(c)) FailWithEachCall(c);
}

void NotePartners(const Call& c) {
  for (const Envelope& given : c.envelopes) NotePartner(c, given.peer);
  for (const Envelope* matched : c.matched) NotePartner(c, matched->peer);
}

void CompareCounts(const Call& c, std::span<const int64_t> sent,
                   std::span<const int64_t> expected) {
  std::vector<int64_t> coming(c.comm->size);
  c.Check(mpi.Alltoall(sent.data(), 1, mpi.INT64_T, coming.data(), 1,
                       mpi.INT64_T, c.comm->handle));
  for (int r = 0; r < c.comm->size; ++r) {
    if (coming[r] == expected[r]) continue;
    c.Fail(
        "JAXMPI_CHECK found a mismatch: recvcounts[%d] is %lld, but "
        "sendcounts[%d] on rank %d is %lld",
        r, static_cast<long long>(expected[r]), c.comm->rank, r,
        static_cast<long long>(coming[r]));
  }
}

void SayGoodbye() { TellPartners({0, 0, 0, 0, Header::kFinished, 0}); }

}  // namespace jaxmpi
