#include "core/communicator.h"

#include <mutex>

namespace jaxmpi {
namespace {

std::mutex mutex;
// Never destroyed: XLA's threads can outlive static destructors.
auto& by_id = *new std::vector<std::shared_ptr<Communicator>>;

}  // namespace

std::string Group::Describe(int member) const {
  std::string text = "rank " + std::to_string(member);
  if (int world = world_ranks[member]; world != member) {
    text += " (" + std::to_string(world) + " in COMM_WORLD)";
  }
  return text;
}

void SetCommunicator(int64_t id, std::shared_ptr<Communicator> comm) {
  std::lock_guard lock(mutex);
  if (static_cast<size_t>(id) >= by_id.size()) by_id.resize(id + 1);
  by_id[id] = std::move(comm);
}

const std::shared_ptr<Communicator>& FindCommunicator(int64_t id) {
  thread_local struct {
    int64_t id = -1;
    std::shared_ptr<Communicator> comm;
  } last;
  if (last.id != id || !last.comm || last.comm->freed) {
    std::lock_guard lock(mutex);
    last = {id, static_cast<size_t>(id) < by_id.size() ? by_id[id] : nullptr};
  }
  return last.comm;
}

}  // namespace jaxmpi
