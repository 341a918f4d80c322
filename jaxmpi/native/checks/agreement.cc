#include "checks/agreement.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "core/hash.h"

namespace jaxmpi {
namespace {

using namespace std::chrono_literals;

bool AllAgree(const Call& c) {
  uint64_t hash = Mix(c.signature.digest, c.origin);
  uint64_t mine[] = {hash, ~hash}, any[2];
  Handle request;
  // Not a blocking one, which a call of mpi4py's could meet.
  c.Check(mpi.Iallreduce(mine, any, 2, mpi.UINT64_T, mpi.BOR, c.handle(),
                         &request));
  for (int done = 0; !done; std::this_thread::yield()) {
    Status status;
    c.Check(mpi.Test(&request, &done, &status));
  }
  return (any[0] & any[1]) == 0;
}

// Rank 0 prints each different call once, with the ranks that made it.
[[noreturn]] void FailWithEachCall(const Call& c) {
  constexpr size_t kMostRanks = 8;
  using Line = std::array<char, 4096>;
  std::string text(c.signature.text);
  if (c.origin) text += ", for collective " + std::to_string(c.origin);
  Line mine{};
  (text += ", at ").append(c.label.source).copy(mine.data(), mine.size() - 1);
  std::vector<Line> lines(c.comm->rank == 0 ? c.comm->size : 0);
  c.Check(mpi.Gather(&mine, sizeof(Line), mpi.BYTE, lines.data(), sizeof(Line),
                     mpi.BYTE, 0, c.handle()));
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
      "under the same transformations, and in the same order:%s",
      report.c_str());
}

}  // namespace

void CompareSignatures(const Call& c) {
  if (!AllAgree(c)) FailWithEachCall(c);
}

void CompareCounts(const Call& c, std::span<const int64_t> sent,
                   std::span<const int64_t> expected) {
  std::vector<int64_t> coming(c.comm->size);
  c.Check(mpi.Alltoall(sent.data(), 1, mpi.INT64_T, coming.data(), 1,
                       mpi.INT64_T, c.handle()));
  for (int r = 0; r < c.comm->size; ++r) {
    if (coming[r] == expected[r]) continue;
    c.Fail(
        "JAXMPI_CHECK found a mismatch: recvcounts[%d] is %lld, but "
        "sendcounts[%d] on rank %d is %lld",
        r, static_cast<long long>(expected[r]), c.comm->rank, r,
        static_cast<long long>(coming[r]));
  }
}

}  // namespace jaxmpi
