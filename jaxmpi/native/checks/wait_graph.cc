#include "checks/wait_graph.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/envelope.h"

namespace jaxmpi {
namespace {

using Stalls = std::map<int, const Stall*>;

// A wait can end only once all of `needs` go on, and one of `helps`, if any.
struct Node {
  std::vector<int> waiters, needs, helps;
  size_t needs_left = 0;
  bool helped = false;

  bool blocked() const { return needs_left || !(helped || helps.empty()); }
};

bool IsBehind(const Stall& stall, const Wait& wait) {
  const auto& entered = stall.entered;  // In the order of their keys.
  auto found = std::ranges::lower_bound(entered, wait.key, {}, &Entered::key);
  if (found != entered.end() && found->key == wait.key) {
    return found->calls < wait.number;
  }
  // It may have made the call, and then freed one whose key is unique.
  return !wait.unique;
}

Node NodeOf(const Wait& wait, const Stalls& stalls, const Members& members) {
  Node node;
  if (wait.kind == Wait::kOneRank) node.needs = {wait.peer};
  auto group = members.find(wait.key);
  if (wait.kind == Wait::kOneRank || group == members.end()) return node;
  if (wait.kind == Wait::kAnyRank) {
    node.helps = group->second;
    return node;
  }
  for (int member : group->second) {
    auto stall = stalls.find(member);
    if (stall == stalls.end()) continue;
    if (!IsBehind(*stall->second, wait)) continue;
    // A rooted collective may let a rank go without the one that is behind.
    if (wait.kind == Wait::kSymmetric || stall->second->finished) {
      node.needs.push_back(member);
    } else if (node.helps.empty()) {
      node.helps = group->second;
      std::iter_swap(node.helps.begin(), std::ranges::find(node.helps, member));
    }
  }
  return node;
}

// The ranks at either end of a long message that is posted at both.
std::set<int> Transferring(const Stalls& stalls) {
  std::multimap<std::tuple<uint64_t, int, int>, int> tags;  // Of the receives.
  for (auto [rank, stall] : stalls) {
    for (const Transfer& t : stall->transfers) {
      if (t.incoming) tags.emplace(std::tuple(t.key, rank, t.peer), t.tag);
    }
  }
  std::set<int> ranks;
  for (auto [rank, stall] : stalls) {
    for (const Transfer& t : stall->transfers) {
      if (t.incoming) continue;
      for (int source : {rank, mpi.ANY_SOURCE}) {
        auto [first, end] = tags.equal_range({t.key, t.peer, source});
        auto matches = [&](auto& tag) { return TagsMatch(tag.second, t.tag); };
        if (std::any_of(first, end, matches)) ranks.insert({rank, t.peer});
      }
    }
  }
  return ranks;
}

}  // namespace

std::vector<Doomed> FindDoomed(const Stalls& all, const Members& members) {
  Stalls stalls = all;
  for (int rank : Transferring(all)) stalls.erase(rank);
  std::set<int> stuck;  // At first all that could be, less each that can go on.
  std::map<Wait, Node> nodes;
  for (auto [rank, stall] : stalls) {
    if (stall->idle) stuck.insert(rank);
    for (const Wait& wait : stall->waits) {
      if (!nodes.count(wait)) nodes[wait] = NodeOf(wait, stalls, members);
      nodes[wait].waiters.push_back(rank);
    }
  }

  std::multimap<int, Node*> needed_by, helping;
  std::vector<Node*> ended;
  for (auto& [wait, node] : nodes) {
    for (int rank : node.needs) {
      if (!stuck.count(rank)) continue;
      needed_by.emplace(rank, &node);
      ++node.needs_left;
    }
    for (int rank : node.helps) {
      helping.emplace(rank, &node);
      node.helped |= !stuck.count(rank);
    }
    if (!node.blocked()) ended.push_back(&node);
  }
  auto update = [&](auto& edges, int rank, auto change) {
    for (auto [edge, end] = edges.equal_range(rank); edge != end; ++edge) {
      bool was_blocked = edge->second->blocked();
      change(*edge->second);
      if (was_blocked && !edge->second->blocked()) {
        ended.push_back(edge->second);
      }
    }
  };
  for (size_t i = 0; i < ended.size(); ++i) {
    for (int rank : ended[i]->waiters) {
      if (!stuck.erase(rank)) continue;
      update(needed_by, rank, [](Node& node) { --node.needs_left; });
      update(helping, rank, [](Node& node) { node.helped = true; });
    }
  }

  std::map<int, int> waits_for;
  for (auto& [wait, node] : nodes) {
    if (!node.blocked()) continue;
    auto is_stuck = [&](int rank) { return stuck.count(rank) > 0; };
    int cause = node.needs_left ? *std::ranges::find_if(node.needs, is_stuck)
                : wait.kind == Wait::kAnyRank ? mpi.ANY_SOURCE
                                              : node.helps.front();
    for (int rank : node.waiters) waits_for.emplace(rank, cause);
  }
  std::vector<Doomed> doomed;
  doomed.reserve(waits_for.size());
  for (auto [rank, cause] : waits_for) doomed.push_back({rank, cause});
  return doomed;
}

}  // namespace jaxmpi
