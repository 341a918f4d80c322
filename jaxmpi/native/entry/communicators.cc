#include "entry/communicators.h"

#include <mutex>
#include <optional>
#include <set>

#include "checks/ledger.h"
#include "checks/leftovers.h"
#include "checks/running.h"
#include "ops/requests.h"
#include "shadow/wildcards.h"

namespace jaxmpi {

// Python holds the address of one for each communicator that it has seen.
struct Record {
  std::shared_ptr<Communicator> comm;
  std::optional<int64_t> id{};
};

namespace {

std::mutex mutex;
auto& records = *new std::set<Record*>;

}  // namespace

std::vector<std::shared_ptr<Communicator>> LiveCommunicators() {
  std::vector<std::shared_ptr<Communicator>> live;
  std::lock_guard lock(mutex);
  live.reserve(records.size());
  for (const Record* record : records) live.push_back(record->comm);
  return live;
}

JAXMPI_EXPORT Record* jaxmpi_add_communicator(uintptr_t handle, bool is_default,
                                              const char* name, uint64_t key,
                                              bool unique, int rank, int size,
                                              const int* world_ranks) {
  auto group = std::make_shared<const Group>(
      Group{key, unique, rank, {world_ranks, world_ranks + size}, name});
  std::shared_ptr<Communicator> comm(new Communicator{
      {handle}, rank, size, is_default, group, OpenLedger(group)});
  std::lock_guard lock(mutex);
  return *records.insert(new Record{comm}).first;
}

JAXMPI_EXPORT void jaxmpi_set_id(Record* record, int64_t id) {
  record->id = id;
  SetCommunicator(id, record->comm);
}

JAXMPI_EXPORT void jaxmpi_note_unreceived(const Record* record) {
  NoteUnreceived(*record->comm);
}

// This makes no call of MPI, which may be holding its lock.
JAXMPI_EXPORT void jaxmpi_remove_communicator(Record* record) {
  std::unique_ptr<Record> owner(record);
  Communicator& comm = *record->comm;
  comm.freed = true;
  CloseLedger(*comm.ledger);
  // MPI lets a request outlive its communicator.
  if (record->id && !HasRequests(comm)) SetCommunicator(*record->id, nullptr);
  std::lock_guard lock(mutex);
  records.erase(record);
}

JAXMPI_EXPORT bool jaxmpi_is_in_use(const Record* record) {
  bool used = false;
  ForEachCall([&](const Call& call, Running&) {
    used |= call.comm == record->comm.get();
  });
  return used || HasHeld(*record->comm);
}

JAXMPI_EXPORT bool jaxmpi_holds_receives() { return AnyHeld(); }

// Returns false if it must be tried again.
JAXMPI_EXPORT bool jaxmpi_stay_behind_held(const Record* record,
                                           int* source_and_tag) {
  int &source = source_and_tag[0], &tag = source_and_tag[1];
  bool can_match = (source == mpi.ANY_SOURCE ||
                    (source >= 0 && source < record->comm->size)) &&
                   (tag == mpi.ANY_TAG || (tag >= 0 && tag <= mpi.max_tag));
  if (!can_match) return true;  // From PROC_NULL, or mpi4py raises.
  auto from =
      StayBehindHeld({.comm = record->comm.get()}, {source, tag, 0, 0, 0, 0});
  if (!from) return false;
  source = from->peer;
  tag = from->tag;
  return true;
}

struct ForeignCall {
  std::shared_ptr<Communicator> comm;
  Call call;
  std::optional<Watched> watched{};
};

// `name` must outlive the call.
JAXMPI_EXPORT ForeignCall* jaxmpi_enter_foreign(const Record* record,
                                                const char* name) {
  auto* foreign = new ForeignCall{record->comm,
                                  {.label = {.name = name},
                                   .kind = Call::kCollective,
                                   .foreign = true,
                                   .comm = record->comm.get()}};
  foreign->call.number = Enter(foreign->call);
  foreign->watched.emplace(foreign->call);
  return foreign;
}

JAXMPI_EXPORT void jaxmpi_leave_foreign(ForeignCall* foreign) {
  delete foreign;
}

}  // namespace jaxmpi
