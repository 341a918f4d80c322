#include "mailbox.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>

#include "buffer.h"
#include "check.h"
#include "counts.h"
#include "messages.h"

namespace jaxmpi {
namespace {

struct Letter {
  explicit Letter(int64_t bytes) : buffer(bytes) {}

  Buffer buffer;
  const Communicator* comm = nullptr;  // Outgoing, unless detached.
  Handle request;                      // Outgoing.
  int source = 0;                      // Incoming: a rank of COMM_WORLD.
};

constexpr char kSameOnAll[] = "All ranks must apply the same transformations";

std::mutex mutex;
auto& outbox = *new std::list<Letter>;
auto& inbox = *new std::list<Letter>;
std::atomic<int64_t> in_flight = 0;  // outbox.size(), without the lock.

// Calls `done`, under the lock, until it returns true.
template <typename F>
void Poll(F done) {
  for (int64_t tries = 0;; ++tries) {
    if (std::lock_guard lock(mutex); done()) return;
    if (tries > 256) std::this_thread::yield();
  }
}

// Discards the sends that have finished. Returns whether the call's
// communicator has any left.
bool Sending(const Call& c) {
  bool left = false;
  for (auto next = outbox.begin(); next != outbox.end();) {
    auto letter = next++;
    int done = 0;
    Status status;
    c.Check(mpi.Test(&letter->request, &done, &status));
    if (done) {
      outbox.erase(letter);
      --in_flight;
    } else {
      left |= letter->comm == c.comm;
    }
  }
  return left;
}

void Start(const Call& c, Letter& letter, const Array& contents, int dest,
           int tag, Handle comm) {
  Extent extent(c, contents);
  letter.comm = c.comm;
  c.Check(mpi.Isend(letter.buffer.data(), extent.count, extent.type, dest, tag,
                    comm, &letter.request));
  ++in_flight;
}

// Moves one message from the shadow to the inbox, if one has come.
bool TakeIn(const Call& c, int world_source) {
  int found = 0;
  Handle message;
  Status status;
  c.Check(mpi.Improbe(world_source, kLetterTag, mpi.shadow, &found, &message,
                      &status));
  if (!found) return false;
  int64_t bytes = status.bytes();
  Letter& letter = inbox.emplace_back(bytes);
  letter.source = status.source();
  Extent extent(c, {nullptr, bytes, 1, mpi.BYTE});
  c.Check(mpi.Mrecv(letter.buffer.data(), extent.count, extent.type, &message,
                    &status));
  return true;
}

Header HeaderOf(const Letter& letter) {
  Header header;
  std::memcpy(&header, letter.buffer.data(), sizeof(header));
  return header;
}

// A tag is ANY_TAG only where a receive was transposed without having run.
bool Match(const Header& a, const Header& b) {
  return a.key == b.key && a.serial == b.serial && a.mark == b.mark &&
         a.kind == b.kind && TagsMatch(a.tag, b.tag);
}

// Fails if rank `source` has given notice that it will send no derivative.
void ReadNotices(const Call& c, int source, int world_source) {
  inbox.remove_if([&](const Letter& letter) {
    Header notice = HeaderOf(letter);
    bool finished = notice.kind == Header::kFinished;
    bool here =
        notice.kind == Header::kInCollective && notice.key == c.comm->key;
    if (letter.source != world_source || !(finished || here)) return false;
    if (finished || notice.serial > CollectivesEntered(c)) {
      c.Fail("JAXMPI_CHECK found a mismatch: rank %d has %s without sending "
             "this derivative. %s", source,
             finished ? "finished" : "gone on to a collective", kSameOnAll);
    }
    return true;
  });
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
  Letter& letter = outbox.emplace_back(c.in.bytes());
  std::copy_n(c.in.data, c.in.bytes(), letter.buffer.data());
  Start(c, letter, c.in, dest, tag, c.comm->handle);
}

void PostOnShadow(const Call& c, int dest, const Header& header,
                  bool detached) {
  int64_t bytes = sizeof(header) + c.in.bytes();
  std::lock_guard lock(mutex);
  if (detached) Sending(c);  // Frees buffers for reuse.
  Letter& letter = outbox.emplace_back(bytes);
  std::memcpy(letter.buffer.data(), &header, sizeof(header));
  std::copy_n(c.in.data, c.in.bytes(), letter.buffer.data() + sizeof(header));
  Start(c, letter, {nullptr, bytes, 1, mpi.BYTE}, WorldRank(c, dest),
        kLetterTag, mpi.shadow);
  if (detached) letter.comm = nullptr;
}

void PostNotice(int world_dest, const Header& notice) {
  std::lock_guard lock(mutex);
  Letter& letter = outbox.emplace_back(sizeof(notice));
  std::memcpy(letter.buffer.data(), &notice, sizeof(notice));
  Start(Errand(""), letter, {nullptr, sizeof(notice), 1, mpi.BYTE}, world_dest,
        kLetterTag, mpi.shadow);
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
      if (jaxmpi_checking) ReadNotices(c, source, world_source);
      if (!TakeIn(c, world_source) || !wanted(inbox.back())) return false;
      letter = std::prev(inbox.end());
    }
    bytes = HeaderOf(*letter).bytes;
    std::copy_n(letter->buffer.data() + sizeof(header),
                std::min(bytes, header.bytes), c.out.data);
    inbox.erase(letter);
    return true;
  });
  if (bytes != header.bytes) {
    c.Fail("expected %lld bytes from rank %d, but its message has %lld. %s, "
           "with one batch size",
           static_cast<long long>(header.bytes), source,
           static_cast<long long>(bytes), kSameOnAll);
  }
}

void Settle(const Call& c) {
  if (in_flight == 0) return;
  Poll([&] {
    if (!Sending(c)) return true;
    TakeIn(c, mpi.ANY_SOURCE);
    return false;
  });
}

bool Deliver() {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return true;
  Call errand = Errand("");
  Sending(errand);
  bool busy = !outbox.empty();
  while (TakeIn(errand, mpi.ANY_SOURCE)) busy = true;
  return busy;
}

void CloseMailbox() {
  std::lock_guard lock(mutex);
  for (Letter& letter : inbox) {
    if (HeaderOf(letter).kind > Header::kReversed) continue;
    Errand("").Report("a derivative from rank %d was never received. %s",
                      letter.source, kSameOnAll);
    if (jaxmpi_checking) EndJob();
    break;
  }
  for (Letter& letter : outbox) mpi.Request_free(&letter.request);
}

}  // namespace jaxmpi
