#include "shadow/queues.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>

#include "core/buffer.h"
#include "core/envelope.h"
#include "core/extent.h"

namespace jaxmpi {
namespace {

struct Message {
  explicit Message(int64_t bytes) : buffer(bytes) {}

  Buffer buffer;
  const Communicator* comm = nullptr;  // Outgoing, unless detached.
  Handle request;                      // Outgoing.
  int source = 0;                      // Incoming: a rank of COMM_WORLD.
};

std::mutex mutex;
auto& outbox = *new std::list<Message>;
auto& inbox = *new std::list<Message>;
std::atomic<int64_t> in_flight = 0;  // outbox.size(), without the lock.
NoticeReader notice_reader = nullptr;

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
    auto message = next++;
    int done = 0;
    Status status;
    c.Check(mpi.Test(&message->request, &done, &status));
    if (done) {
      outbox.erase(message);
      --in_flight;
    } else {
      left |= message->comm == c.comm;
    }
  }
  return left;
}

void Start(const Call& c, Message& message, const Array& contents, int dest,
           int tag, Handle comm) {
  Extent extent(c, contents);
  message.comm = c.comm;
  c.Check(mpi.Isend(message.buffer.data(), extent.count, extent.type, dest, tag,
                    comm, &message.request));
  ++in_flight;
}

// Moves one message from the shadow to the inbox, if one has come.
bool TakeIn(const Call& c, int world_source) {
  int found = 0;
  Handle handle;
  Status status;
  c.Check(mpi.Improbe(world_source, kMessageTag, mpi.shadow, &found, &handle,
                      &status));
  if (!found) return false;
  int64_t bytes = status.bytes();
  Message& message = inbox.emplace_back(bytes);
  message.source = status.source();
  Extent extent(c, {nullptr, bytes, 1, mpi.BYTE});
  c.Check(mpi.Mrecv(message.buffer.data(), extent.count, extent.type, &handle,
                    &status));
  return true;
}

Header HeaderOf(const Message& message) {
  Header header;
  std::memcpy(&header, message.buffer.data(), sizeof(header));
  return header;
}

// A tag is ANY_TAG only where a receive was transposed without having run.
bool Match(const Header& a, const Header& b) {
  return a.key == b.key && a.serial == b.serial && a.mark == b.mark &&
         a.kind == b.kind && TagsMatch(a.tag, b.tag);
}

void ReadNotices(const Call& c, int source, int world_source) {
  inbox.remove_if([&](const Message& message) {
    Header header = HeaderOf(message);
    return message.source == world_source && header.is_notice() &&
           notice_reader(c, source, header);
  });
}

int WorldRank(const Call& c, int peer) {
  int rank = c.comm->world_ranks[peer];
  if (rank == mpi.UNDEFINED) {
    c.Fail(
        "rank %d is outside this process's COMM_WORLD, so a point-to-point "
        "derivative cannot reach it",
        peer);
  }
  return rank;
}

}  // namespace

void Post(const Call& c, const Array& data, int dest, int tag) {
  std::lock_guard lock(mutex);
  Message& message = outbox.emplace_back(data.bytes());
  std::copy_n(data.data, data.bytes(), message.buffer.data());
  Start(c, message, data, dest, tag, c.comm->handle);
}

void PostOnShadow(const Call& c, const Array& data, int dest,
                  const Header& header, bool detached) {
  int64_t bytes = sizeof(header) + data.bytes();
  std::lock_guard lock(mutex);
  if (detached) Sending(c);  // Frees buffers for reuse.
  Message& message = outbox.emplace_back(bytes);
  std::memcpy(message.buffer.data(), &header, sizeof(header));
  std::copy_n(data.data, data.bytes(), message.buffer.data() + sizeof(header));
  Start(c, message, {nullptr, bytes, 1, mpi.BYTE}, WorldRank(c, dest),
        kMessageTag, mpi.shadow);
  if (detached) message.comm = nullptr;
}

void PostNotice(int world_dest, const Header& notice) {
  std::lock_guard lock(mutex);
  Message& message = outbox.emplace_back(sizeof(notice));
  std::memcpy(message.buffer.data(), &notice, sizeof(notice));
  Start(Call(), message, {nullptr, sizeof(notice), 1, mpi.BYTE}, world_dest,
        kMessageTag, mpi.shadow);
}

void SetNoticeReader(NoticeReader reader) { notice_reader = reader; }

void ReceiveOnShadow(const Call& c, const Array& data, int source,
                     const Header& header) {
  int world_source = WorldRank(c, source);
  auto wanted = [&](const Message& message) {
    return message.source == world_source && Match(HeaderOf(message), header);
  };
  int64_t bytes = 0;
  Poll([&] {
    auto message = std::find_if(inbox.begin(), inbox.end(), wanted);
    if (message == inbox.end()) {
      if (notice_reader) ReadNotices(c, source, world_source);
      if (!TakeIn(c, world_source) || !wanted(inbox.back())) return false;
      message = std::prev(inbox.end());
    }
    bytes = HeaderOf(*message).bytes;
    std::copy_n(message->buffer.data() + sizeof(header),
                std::min(bytes, header.bytes), data.data);
    inbox.erase(message);
    return true;
  });
  if (bytes != header.bytes) {
    c.Fail(
        "expected %lld bytes from rank %d, but its message has %lld. %s, "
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

bool Progress() {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return true;
  Call own;
  Sending(own);
  bool busy = !outbox.empty();
  while (TakeIn(own, mpi.ANY_SOURCE)) busy = true;
  return busy;
}

bool CloseQueues() {
  std::lock_guard lock(mutex);
  for (Message& message : outbox) mpi.Request_free(&message.request);
  for (const Message& message : inbox) {
    if (HeaderOf(message).is_notice()) continue;
    Call().Report("a derivative from rank %d was never received. %s",
                  message.source, kSameOnAll);
    return true;
  }
  return false;
}

}  // namespace jaxmpi
