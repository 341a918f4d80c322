#include "checks/judge.h"

#include <map>
#include <set>

#include "checks/wait_graph.h"
#include "shadow/mail.h"

std::atomic<double> jaxmpi_patience_seconds = 8;

namespace jaxmpi {
namespace {

struct Report {
  Stall stall;
  Clock::time_point since;
  int64_t confirmed = 0;  // The last round that it answered.
};

auto& reports = *new std::map<int, Report>;
auto& members = *new Members;
auto& asked = *new std::set<uint64_t>;  // For the members of these.
int64_t this_round = 0;
Clock::time_point round_began;

void ReadStall(Letter& letter) {
  Report& report = reports[letter.source()] = {{}, Clock::now()};
  Stall& stall = report.stall;
  stall.idle = letter.Take<bool>();
  stall.finished = letter.Take<bool>();
  stall.waits = letter.TakeVector<Wait>();
  stall.transfers = letter.TakeVector<Transfer>();
  stall.entered = letter.TakeVector<Entered>();
  for (const Wait& wait : stall.waits) {
    if (wait.kind == Wait::kOneRank || !asked.insert(wait.key).second) continue;
    Letter()
        .Put(Topic::kMembers)
        .Put(wait.key)
        .Send(letter.source(), ShadowTag::kFromJudge);
  }
}

void Read(Letter& letter) {
  switch (letter.Take<Topic>()) {
    case Topic::kStalled: return ReadStall(letter);
    case Topic::kGoneOn: reports.erase(letter.source()); return;
    case Topic::kStillThere:
      if (auto found = reports.find(letter.source()); found != reports.end()) {
        found->second.confirmed = letter.Take<int64_t>();
      }
      return;
    case Topic::kMembers:
      auto key = letter.Take<uint64_t>();
      if (auto ranks = letter.TakeVector<int>(); ranks.empty()) {
        asked.erase(key);
      } else {
        members[key] = ranks;
      }
  }
}

// Those that had lasted when this round began.
std::map<int, const Stall*> Ripe(bool confirmed) {
  std::map<int, const Stall*> stalls;
  for (auto& [rank, report] : reports) {
    if (round_began - report.since > Seconds(jaxmpi_patience_seconds) &&
        (!confirmed || report.confirmed == this_round)) {
      stalls[rank] = &report.stall;
    }
  }
  return stalls;
}

std::string Describe(const std::vector<Doomed>& doomed) {
  constexpr size_t kMostRanks = 8;
  std::string text;
  for (size_t i = 0; i < std::min(doomed.size(), kMostRanks); ++i) {
    auto [rank, other] = doomed[i];
    text += (i ? "; rank " : "rank ") + std::to_string(rank) + " waits for ";
    if (other == mpi.ANY_SOURCE) {
      text += "any rank";
      continue;
    }
    text += "rank " + std::to_string(other);
    if (reports[other].stall.finished) text += ", which has finished";
  }
  if (doomed.size() > kMostRanks) {
    text +=
        "; and " + std::to_string(doomed.size() - kMostRanks) + " more wait";
  }
  return text;
}

}  // namespace

std::optional<std::string> Judge() {
  while (auto letter = Letter::Receive(ShadowTag::kToJudge)) Read(*letter);
  if (reports.empty()) {
    members.clear();
    asked.clear();
  }
  auto now = Clock::now();
  if (now - round_began < Seconds(jaxmpi_patience_seconds / 8)) {
    return std::nullopt;
  }
  auto doomed = FindDoomed(Ripe(/*confirmed=*/true), members);
  if (!doomed.empty()) return Describe(doomed);
  ++this_round;
  round_began = now;
  auto suspects = Ripe(/*confirmed=*/false);
  if (FindDoomed(suspects, members).empty()) return std::nullopt;
  for (auto [rank, stall] : suspects) {
    Letter()
        .Put(Topic::kStillThere)
        .Put(this_round)
        .Send(rank, ShadowTag::kFromJudge);
  }
  return std::nullopt;
}

}  // namespace jaxmpi
