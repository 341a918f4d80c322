#include "checks/ledger.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "checks/descriptions.h"
#include "shadow/mail.h"

namespace jaxmpi {
namespace {

// A rank that is further ahead of its neighbour than this goes unchecked.
constexpr size_t kMostEntries = 1 << 20;

struct Entry {
  uint64_t digest;  // 0 for a call of mpi4py's, which can meet any of ours.
  uint64_t origin;

  bool operator==(const Entry&) const = default;
};

struct Shared {
  int64_t number, leaf;
  uint64_t digest;
  double tolerance;
  Fingerprint fingerprint;

  auto place() const { return std::tie(number, leaf); }
};

// One rank's entries that have yet to be compared.
struct Page {
  int64_t first = 1;  // The number of the first.
  std::deque<Entry> entries;
  std::deque<Shared> values;
  bool closed = false;

  void Add(const std::vector<Entry>& more, const std::vector<Shared>& shared) {
    entries.insert(entries.end(), more.begin(), more.end());
    values.insert(values.end(), shared.begin(), shared.end());
    if (entries.size() > kMostEntries) Drop(entries.size() - kMostEntries);
    while (values.size() > kMostEntries) values.pop_front();
  }

  void Drop(int64_t count) {
    count = std::clamp<int64_t>(count, 0, entries.size());
    entries.erase(entries.begin(), entries.begin() + count);
    first += count;
  }
};

}  // namespace

struct Ledger {
  std::mutex mutex;
  // Under the lock.
  std::shared_ptr<const Group> group;  // Null until this rank opens it.
  int64_t calls = 0;
  int openings = 0;
  bool ambiguous = false;
  std::vector<Entry> new_entries;
  std::vector<Shared> new_values;
  // The watchdog's own.
  Page mine, theirs;
  int neighbour = 0;       // The rank of COMM_WORLD that sent `theirs`.
  bool abandoned = false;  // It is ambiguous on one of the two ranks.
};

namespace {

std::mutex mutex;
auto& ledgers = *new std::map<uint64_t, std::shared_ptr<Ledger>>;

std::shared_ptr<Ledger> LedgerOf(uint64_t key) {
  std::lock_guard lock(mutex);
  auto& ledger = ledgers[key];
  return ledger ? ledger : ledger = std::make_shared<Ledger>();
}

// Those that this rank has opened.
auto OpenedLedgers() {
  std::vector<std::pair<std::shared_ptr<Ledger>, std::shared_ptr<const Group>>>
      opened;
  std::lock_guard lock(mutex);
  for (auto& [key, ledger] : ledgers) {
    std::lock_guard inner(ledger->mutex);
    if (ledger->group) opened.emplace_back(ledger, ledger->group);
  }
  return opened;
}

int Next(const Group& group) { return (group.rank + 1) % group.size(); }

int Previous(const Group& group) {
  return (group.rank + group.size() - 1) % group.size();
}

// Whether rank `from` sends its entries to the rank before it. They form a
// ring, except that a pair needs only one comparison.
bool Tells(const Group& group, int from, int other) {
  return (group.size() > 2 || from == 1) &&
         group.world_ranks[other] != mpi.UNDEFINED;
}

bool Tells(const Group& group) {
  return Tells(group, group.rank, Previous(group));
}

bool Listens(const Group& group) {
  return Tells(group, Next(group), Next(group));
}

std::string Line(const Group& group, int member, const std::string& text) {
  return "\n  " + group.Describe(member) + ": " + text;
}

std::string TextOf(const Group& group, int member, uint64_t digest) {
  return RecallText(group.world_ranks[member], digest);
}

[[noreturn]] void FailAsDifferent(const Group& group, long long number,
                                  const Entry& mine, const Entry& theirs) {
  bool same_call = mine.digest == theirs.digest;
  auto line = [&](int member, const Entry& entry) {
    std::string text = TextOf(group, member, entry.digest);
    if (same_call) {
      text += entry.origin ? ", for collective " + std::to_string(entry.origin)
                           : ", from linear_transpose";
    }
    return Line(group, member, text);
  };
  Call().Fail("ranks differ in collective %lld on %s. %s:%s%s", number,
              group.name.c_str(),
              same_call ? "All ranks must call their pullbacks and linearized "
                          "functions in the same order"
                        : "All ranks must make the same call, under the same "
                          "transformations",
              line(group.rank, mine).c_str(),
              line(Next(group), theirs).c_str());
}

void CompareCalls(const Group& group, Page& mine, Page& theirs) {
  mine.Drop(theirs.first - mine.first);
  theirs.Drop(mine.first - theirs.first);
  int64_t count = std::min(mine.entries.size(), theirs.entries.size());
  auto a = mine.entries.begin(), b = theirs.entries.begin();
  for (int64_t i = 0; i < count; ++i, ++a, ++b) {
    if (*a != *b && a->digest && b->digest) {
      FailAsDifferent(group, mine.first + i, *a, *b);
    }
  }
  mine.Drop(count);
  theirs.Drop(count);
}

void CompareValues(const Group& group, Page& mine, Page& theirs) {
  while (!mine.values.empty() && !theirs.values.empty()) {
    const Shared a = mine.values.front(), b = theirs.values.front();
    if (a.place() <= b.place()) mine.values.pop_front();
    if (b.place() <= a.place()) theirs.values.pop_front();
    double distance = Distance(a.fingerprint, b.fingerprint);
    if (a.place() != b.place() || distance <= a.tolerance) continue;
    Call().Fail(
        "a shared value differs between %s and %s of %s, by about %.1g of its "
        "norm, which is %.9g and %.9g:\n  %s\nThe operand of from_shared must "
        "be the same on all ranks. So must the cotangent of sum_to_shared, "
        "whose result must pass through from_shared before it meets local data",
        group.Describe(group.rank).c_str(), group.Describe(Next(group)).c_str(),
        group.name.c_str(), distance, a.fingerprint.norm, b.fingerprint.norm,
        TextOf(group, group.rank, a.digest).c_str());
  }
}

// The place in `page` of its first call of ours, or its size.
int64_t FirstOfOurs(const Page& page) {
  return std::ranges::find_if(page.entries, &Entry::digest) -
         page.entries.begin();
}

// Fails if `page`, of rank `maker`, holds a call. The other rank makes no more.
void RequireNone(const Group& group, const Page& page, int maker, int other) {
  int64_t at = FirstOfOurs(page);
  if (at == std::ssize(page.entries)) return;
  Call().Fail("%s is done with %s, but never made collective %s:%s",
              group.Describe(other).c_str(), group.name.c_str(),
              std::to_string(page.first + at).c_str(),
              Line(group, maker, TextOf(group, maker, page.entries[at].digest))
                  .c_str());
}

void Compare(const Group& group, Ledger& ledger) {
  Page &mine = ledger.mine, &theirs = ledger.theirs;
  if (ledger.abandoned) {
    for (Page* page : {&mine, &theirs}) *page = Page();
    return;
  }
  CompareCalls(group, mine, theirs);
  CompareValues(group, mine, theirs);
  if (theirs.closed) RequireNone(group, mine, group.rank, Next(group));
  if (mine.closed) RequireNone(group, theirs, Next(group), group.rank);
}

}  // namespace

std::shared_ptr<Ledger> OpenLedger(std::shared_ptr<const Group> group) {
  auto ledger = LedgerOf(group->key);
  std::lock_guard lock(ledger->mutex);
  ledger->group = std::move(group);
  if (++ledger->openings > 1) ledger->ambiguous = true;
  return ledger;
}

void CloseLedger(Ledger& ledger) {
  std::lock_guard lock(ledger.mutex);
  --ledger.openings;
}

int64_t Enter(const Call& c) {
  Ledger& ledger = *c.comm->ledger;
  std::lock_guard lock(ledger.mutex);
  ledger.new_entries.push_back({c.signature.digest, c.origin});
  return ++ledger.calls;
}

void EnterShared(const Call& c, std::span<const Fingerprint> leaves,
                 double tolerance) {
  Ledger& ledger = *c.comm->ledger;
  std::lock_guard lock(ledger.mutex);
  for (int64_t leaf = 0; leaf < std::ssize(leaves); ++leaf) {
    ledger.new_values.push_back(
        {c.number, leaf, c.signature.digest, tolerance, leaves[leaf]});
  }
}

bool IsAmbiguous(Ledger& ledger) {
  std::lock_guard lock(ledger.mutex);
  return ledger.ambiguous;
}

std::vector<Entered> CallsEntered() {
  std::vector<Entered> entered;
  for (auto& [ledger, group] : OpenedLedgers()) {
    std::lock_guard lock(ledger->mutex);
    entered.push_back({group->key, ledger->calls});
  }
  return entered;
}

void SendEntries() {
  for (auto& [ledger, group] : OpenedLedgers()) {
    std::vector<Entry> entries;
    std::vector<Shared> values;
    std::unique_lock lock(ledger->mutex);
    entries.swap(ledger->new_entries);
    values.swap(ledger->new_values);
    ledger->new_entries.reserve(entries.size());
    // A key that is not unique may be opened again.
    bool closed = group->unique && ledger->openings == 0;
    bool ambiguous = ledger->ambiguous;
    lock.unlock();
    if (entries.empty() && values.empty() && closed == ledger->mine.closed) {
      continue;
    }
    if (Tells(*group)) {
      Letter letter;
      letter.Put(group->key).Put(closed).Put(ambiguous);
      letter.Put(entries).Put(values).Send(group->world_ranks[Previous(*group)],
                                           ShadowTag::kLedger);
    }
    if (Listens(*group)) ledger->mine.Add(entries, values);
    ledger->mine.closed = closed;
    ledger->abandoned |= ambiguous;
  }
}

void CompareEntries() {
  while (auto letter = Letter::Receive(ShadowTag::kLedger)) {
    auto ledger = LedgerOf(letter->Take<uint64_t>());
    ledger->neighbour = letter->source();
    ledger->theirs.closed = letter->Take<bool>();
    ledger->abandoned |= letter->Take<bool>();
    auto entries = letter->TakeVector<Entry>();
    ledger->theirs.Add(entries, letter->TakeVector<Shared>());
  }
  for (auto& [ledger, group] : OpenedLedgers()) {
    if (Listens(*group)) Compare(*group, *ledger);
    if (ledger->mine.closed && (ledger->theirs.closed || !Listens(*group))) {
      std::lock_guard lock(mutex);
      ledgers.erase(group->key);
    }
  }
}

void CompareLastEntries() {
  CompareEntries();
  for (auto& [ledger, group] : OpenedLedgers()) {
    ledger->mine.closed = ledger->theirs.closed = true;
    if (Listens(*group)) Compare(*group, *ledger);
  }
  std::lock_guard lock(mutex);
  for (auto& [key, ledger] : ledgers) {
    const Page& theirs = ledger->theirs;
    int64_t at = FirstOfOurs(theirs);
    if (ledger->group || at == std::ssize(theirs.entries)) continue;
    Call().Fail(
        "never used the communicator on which rank %d called %s",
        ledger->neighbour,
        RecallText(ledger->neighbour, theirs.entries[at].digest).c_str());
  }
}

}  // namespace jaxmpi
