#include "core/call.h"

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

namespace jaxmpi {
namespace {

std::atomic<bool> ending = false;

void Print(const Call& c, const char* format, va_list args) {
  static constexpr const char* kRoles[] = {"", " (tangent)", " (backward pass)",
                                           " (replay)"};
  std::string line = "jaxmpi";
  if (!c.label.name.empty()) {
    (line += c.foreign ? ", in mpi4py's " : ".") += c.label.name;
  }
  line += kRoles[static_cast<int>(c.role)];
  line += " on " + (c.comm ? c.comm->group->Describe(c.comm->rank)
                           : "rank " + std::to_string(mpi.world_rank));
  if (!c.label.source.empty()) (line += " at ") += c.label.source;
  char* message = nullptr;
  if (vasprintf(&message, format, args) < 0) message = nullptr;
  // One write, so that the lines of ranks do not mix.
  ((line += ": ") += message ? message : format) += '\n';
  std::fputs(line.c_str(), stderr);
  std::free(message);
}

}  // namespace

void Call::Report(const char* format, ...) const {
  va_list args;
  va_start(args, format);
  Print(*this, format, args);
  va_end(args);
}

void Call::Fail(const char* format, ...) const {
  va_list args;
  va_start(args, format);
  Print(*this, format, args);
  va_end(args);
  EndJob();
}

bool JobIsEnding() { return ending; }

void EndJob() {
  ending = true;
  std::fflush(nullptr);
  // A launcher drops the output that it has not yet forwarded at an abort.
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  int finalized = 0;
  mpi.Finalized(&finalized);
  if (!finalized) mpi.Abort(mpi.COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

void Call::FailInMpi(int code) const {
  char text[8192] = "";
  int length = 0;
  mpi.Error_string(code, text, &length);
  std::string peer;
  for (int rank : {sending.load().rank, receiving.load().rank}) {
    if (rank >= 0) peer = "\n  It was waiting for peer " + std::to_string(rank);
  }
  Report("MPI reports: %s%s", text, peer.c_str());
  // The usual cause is that ranks differ, which the watchdogs are about to say.
  if (collective() && comm->size > 1) {
    std::this_thread::sleep_for(std::chrono::seconds(3));
  }
  EndJob();
}

void Call::FailAsFreed() const {
  Fail("its communicator was freed, or MPI finalized, before it ran");
}

}  // namespace jaxmpi
