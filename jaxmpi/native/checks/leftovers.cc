#include "checks/leftovers.h"

#include <mutex>
#include <string>

#include "checks/descriptions.h"
#include "core/call.h"
#include "shadow/inbox.h"

namespace jaxmpi {
namespace {

std::mutex mutex;
auto &on_default = *new std::string, &elsewhere = *new std::string;

}  // namespace

void NoteUnreceived(const Communicator& comm) {
  int found = 0;
  Status status;
  // The first probe may only bring a message in.
  for (int tries = 0; tries < 2 && !found; ++tries) {
    mpi.Iprobe(mpi.ANY_SOURCE, mpi.ANY_TAG, comm.handle, &found, &status);
  }
  if (!found) return;
  std::lock_guard lock(mutex);
  (comm.is_default ? on_default : elsewhere) =
      comm.group->Describe(status.source()) + " with tag " +
      std::to_string(status.tag()) + ", on " + comm.group->name;
}

bool ReportUnreceived(bool elsewhere_too) {
  std::lock_guard lock(mutex);
  auto& what = on_default.empty() && elsewhere_too ? elsewhere : on_default;
  if (what.empty()) return false;
  Call().Report("a send from %s, was never received", what.c_str());
  return true;
}

bool ReportUnclaimed() {
  auto left = UnclaimedDerivative();
  if (!left) return false;
  Call().Report(
      "a derivative from rank %d with tag %d was never received: %s. %s",
      left->source, left->header.tag,
      RecallText(left->source, left->header.digest).c_str(), kSameOnAll);
  return true;
}

}  // namespace jaxmpi
