#include "checks/stalls.h"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "checks/idleness.h"
#include "checks/judge.h"
#include "checks/running.h"
#include "checks/wait_graph.h"
#include "shadow/mail.h"
#include "shadow/outbox.h"

namespace jaxmpi {
namespace {

// This rank's calls, at one moment.
struct Scene {
  Stall stall;
  std::set<uint64_t> serials;  // Of the calls that have stalled.
  std::set<int> callers;
  std::map<uint64_t, std::shared_ptr<const Group>> groups;
  bool moving = false;  // A call is young, or waits for no other rank.
  Seconds longest{};
};

// mpi4py may have posted the other end of a long message, unknown to us.
Seconds Allowance(const Call& c) {
  constexpr double kSlowestBytesPerSecond = 10e6;
  if (c.kind != Call::kMessage || c.comm->is_default || c.outputs.empty()) {
    return {};
  }
  return Seconds(c.out().bytes() / kSlowestBytesPerSecond);
}

// Returns whether the call waits for another rank.
bool AddWaits(const Call& c, Scene& scene) {
  const Group& group = *c.comm->group;
  scene.groups[group.key] = c.comm->group;
  std::vector<Wait>& waits = scene.stall.waits;
  if (c.collective()) {
    if (IsAmbiguous(*c.comm->ledger)) return false;
    auto kind =
        c.kind == Call::kSymmetric ? Wait::kSymmetric : Wait::kCollective;
    waits.push_back({.kind = kind,
                     .key = group.key,
                     .number = c.number,
                     .unique = group.unique});
    return true;
  }
  size_t before = waits.size();
  for (bool incoming : {false, true}) {
    Peer peer = incoming ? c.receiving : c.sending;
    if (peer.rank == Peer::kNone || peer.rank == mpi.PROC_NULL) continue;
    Transfer transfer(group, peer.rank, peer.tag, incoming);
    waits.push_back(peer.rank == mpi.ANY_SOURCE
                        ? Wait{.kind = Wait::kAnyRank, .key = group.key}
                        : Wait{.kind = Wait::kOneRank, .peer = transfer.peer});
    if (peer.tag != Peer::kOnShadow &&
        (incoming ? c.out() : c.in()).bytes() >= kLongTransferBytes) {
      scene.stall.transfers.push_back(transfer);
    }
  }
  return waits.size() > before;
}

Scene Look(Seconds patience) {
  Scene scene;
  ForEachCall([&](const Call& call, Running& running) {
    scene.callers.insert(running.thread);
    scene.longest = std::max(scene.longest, running.waited);
    bool finalizing = call.kind == Call::kFinalize;
    if (running.waited > patience + Allowance(call) &&
        (finalizing || AddWaits(call, scene))) {
      scene.serials.insert(running.serial);
      scene.stall.finished |= finalizing;
    } else {
      scene.moving = true;
    }
  });
  return scene;
}

// Whether the threads that are in no call have been idle for a while.
bool HaveBeenIdle(const Scene& scene, Seconds patience) {
  static Clock::time_point last_active;
  auto now = Clock::now();
  if (scene.longest < patience / 4 || !OthersAreIdle(scene.callers)) {
    last_active = now;
  }
  return now - last_active > patience / 2;
}

void Tell(const Stall& stall) {
  Letter letter;
  letter.Put(Topic::kStalled).Put(stall.idle).Put(stall.finished);
  letter.Put(stall.waits).Put(stall.transfers).Put(CallsEntered());
  letter.Send(kJudge, ShadowTag::kToJudge);
}

void Answer(Letter& question, const Scene& scene) {
  Letter answer;
  auto topic = question.Take<Topic>();
  if (topic == Topic::kStillThere) {
    answer.Put(topic).Put(question.Take<int64_t>());
  } else {
    auto key = question.Take<uint64_t>();
    auto group = scene.groups.find(key);
    answer.Put(topic).Put(key).Put(group == scene.groups.end()
                                       ? std::vector<int>()
                                       : group->second->world_ranks);
  }
  answer.Send(kJudge, ShadowTag::kToJudge);
}

}  // namespace

void ReportStalls(RequestLister list_requests) {
  static Clock::time_point last_look;
  static auto& told = *new Scene;
  Seconds patience(jaxmpi_patience_seconds);
  if (Clock::now() - last_look < patience / 16) return;
  last_look = Clock::now();

  Scene scene = Look(patience);
  Stall& stall = scene.stall;
  // A finished rank's other threads can make no call.
  stall.idle = stall.finished || HaveBeenIdle(scene, patience);
  stall.idle &= !scene.moving;
  if (!scene.serials.empty()) {
    list_requests(stall.transfers);
    if (ListOutbox(stall.transfers)) scene.serials.clear();
    std::ranges::sort(stall.transfers);
    auto repeats = std::ranges::unique(stall.transfers);
    stall.transfers.erase(repeats.begin(), repeats.end());
  }
  if (scene.serials.empty()) {
    if (!told.serials.empty()) {
      Letter().Put(Topic::kGoneOn).Send(kJudge, ShadowTag::kToJudge);
    }
  } else if (scene.serials != told.serials || stall.idle != told.stall.idle ||
             stall.waits != told.stall.waits ||
             stall.transfers != told.stall.transfers) {
    Tell(stall);
  }
  told = std::move(scene);
  while (auto question = Letter::Receive(ShadowTag::kFromJudge)) {
    Answer(*question, told);
  }
}

}  // namespace jaxmpi
