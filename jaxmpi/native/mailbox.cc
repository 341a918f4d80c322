#include "mailbox.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "counts.h"

namespace jaxmpi {
namespace {

constexpr int kShadowTag = 0;
constexpr size_t kSpareLetters = 16;
constexpr int64_t kSpareLetterBytes = 64 << 20;

struct Letter {
  std::unique_ptr<char[]> data;
  int64_t capacity = 0;
  const Communicator* comm = nullptr;  // Outgoing: only ever compared.
  Handle request;                      // Outgoing.
  int source = 0;                      // Incoming: a rank of COMM_WORLD.
};
using Letters = std::list<Letter>;

// Letters move between these lists, so a steady exchange allocates nothing.
std::mutex mutex;
Letters& outbox = *new Letters;
Letters& inbox = *new Letters;
Letters& spare = *new Letters;
std::atomic<int64_t> in_flight = 0;  // outbox.size(), readable without the lock.

Letter& Append(Letters& letters, int64_t bytes) {
  if (spare.empty()) spare.emplace_back();
  letters.splice(letters.end(), spare, spare.begin());
  Letter& letter = letters.back();
  if (letter.capacity < bytes) {
    letter.data.reset(new char[bytes]);
    letter.capacity = bytes;
  }
  return letter;
}

void Discard(Letters& letters, Letters::iterator letter) {
  if (spare.size() < kSpareLetters && letter->capacity <= kSpareLetterBytes) {
    spare.splice(spare.begin(), letters, letter);
  } else {
    letters.erase(letter);
  }
}

// Calls `done`, under the lock, until it returns true.
template <typename F>
void Poll(F done) {
  for (int64_t tries = 0;; ++tries) {
    if (std::lock_guard lock(mutex); done()) return;
    if (tries > 256) std::this_thread::yield();
  }
}

// Discards the sends that have finished. Returns whether `comm` has any left,
// or if it is null, whether any communicator has.
bool Sending(const Call& c, const Communicator* comm) {
  bool left = false;
  for (auto next = outbox.begin(); next != outbox.end();) {
    auto letter = next++;
    int done = 0;
    Status status;
    c.Check(mpi.Test(&letter->request, &done, &status));
    if (done) {
      Discard(outbox, letter);
      --in_flight;
    } else {
      left |= !comm || letter->comm == comm;
    }
  }
  return left;
}

void Start(const Call& c, Letter& letter, const Array& contents, int dest,
           int tag, Handle comm) {
  Extent extent(c, contents);
  letter.comm = c.comm;
  c.Check(mpi.Isend(letter.data.get(), extent.count, extent.type, dest, tag,
                    comm, &letter.request));
  ++in_flight;
}

// Moves one message from the shadow to the inbox, if one has come.
bool TakeIn(const Call& c, int world_source) {
  int found = 0;
  Handle message;
  Status status;
  c.Check(mpi.Improbe(world_source, kShadowTag, mpi.shadow, &found, &message,
                      &status));
  if (!found) return false;
  int64_t bytes = status.bytes();
  Letter& letter = Append(inbox, bytes);
  letter.source = status.source();
  Extent extent(c, {nullptr, bytes, 1, mpi.BYTE});
  c.Check(mpi.Mrecv(letter.data.get(), extent.count, extent.type, &message,
                    &status));
  return true;
}

Header HeaderOf(const Letter& letter) {
  Header header;
  std::memcpy(&header, letter.data.get(), sizeof(header));
  return header;
}

// A tag is ANY_TAG only where a receive was transposed without having run.
bool Match(const Header& a, const Header& b) {
  return a.key == b.key && a.serial == b.serial && a.mark == b.mark &&
         a.reversed == b.reversed &&
         (a.tag == b.tag || a.tag == mpi.ANY_TAG || b.tag == mpi.ANY_TAG);
}

int WorldRank(const Call& c, int peer) {
  int rank = c.comm->world_ranks[peer];
  if (rank == mpi.UNDEFINED) {
    c.Fail("rank %d is outside this process's COMM_WORLD, so a point-to-point "
           "derivative cannot reach it", peer);
  }
  return rank;
}

}  // namespace

void Post(const Call& c, int dest, int tag) {
  std::lock_guard lock(mutex);
  Letter& letter = Append(outbox, c.in.bytes());
  std::copy_n(c.in.data, c.in.bytes(), letter.data.get());
  Start(c, letter, c.in, dest, tag, c.comm->handle);
}

void PostOnShadow(const Call& c, int dest, const Header& header) {
  int64_t bytes = sizeof(header) + c.in.bytes();
  std::lock_guard lock(mutex);
  Letter& letter = Append(outbox, bytes);
  std::memcpy(letter.data.get(), &header, sizeof(header));
  std::copy_n(c.in.data, c.in.bytes(), letter.data.get() + sizeof(header));
  Start(c, letter, {nullptr, bytes, 1, mpi.BYTE}, WorldRank(c, dest),
        kShadowTag, mpi.shadow);
}

void ReceiveOnShadow(const Call& c, int source, const Header& header) {
  int world_source = WorldRank(c, source);
  auto wanted = [&](const Letter& letter) {
    return letter.source == world_source && Match(HeaderOf(letter), header);
  };
  int64_t bytes = 0;
  Poll([&] {
    auto letter = std::find_if(inbox.begin(), inbox.end(), wanted);
    if (letter == inbox.end()) {
      if (!TakeIn(c, world_source) || !wanted(inbox.back())) return false;
      letter = std::prev(inbox.end());
    }
    bytes = HeaderOf(*letter).bytes;
    std::copy_n(letter->data.get() + sizeof(header),
                std::min(bytes, header.bytes), c.out.data);
    Discard(inbox, letter);
    return true;
  });
  if (bytes != header.bytes) {
    c.Fail("expected %lld bytes from rank %d, but its message has %lld. All "
           "ranks must apply the same transformations, with one batch size",
           static_cast<long long>(header.bytes), source,
           static_cast<long long>(bytes));
  }
}

void Settle(const Call& c) {
  if (in_flight == 0) return;
  Poll([&] {
    if (!Sending(c, c.comm)) return true;
    TakeIn(c, mpi.ANY_SOURCE);
    return false;
  });
}

// MPI must not be finalized while it still reads from the outbox.
JAXMPI_EXPORT void jaxmpi_settle_all() {
  Call call{};
  call.name = "send";
  Settle(call);
}

}  // namespace jaxmpi
