#include "call.h"

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include "check.h"
#include "watchdog.h"

namespace jaxmpi {
namespace {

void Print(const Call& c, const char* format, va_list args) {
  static constexpr const char* kRoles[] = {"", " (tangent)", " (backward pass)",
                                           " (replay)"};
  std::string line = "jaxmpi";
  if (!c.label.name().empty()) (line += ".") += c.label.name();
  line += kRoles[static_cast<int>(c.role)];
  line += " on rank " + std::to_string(c.comm ? c.comm->rank : mpi.world_rank);
  if (c.comm && c.comm->rank != mpi.world_rank) {
    line += " (" + std::to_string(mpi.world_rank) + " in COMM_WORLD)";
  }
  if (!c.label.source().empty()) (line += " at ") += c.label.source();
  char* message = nullptr;
  if (vasprintf(&message, format, args) < 0) message = nullptr;
  // One write, so that the lines of ranks do not mix.
  ((line += ": ") += message ? message : format) += "\n";
  std::fputs(line.c_str(), stderr);
  std::free(message);
}

}  // namespace

std::string_view Label::Part(int index) const {
  constexpr char kSeparator = '\x1f';
  std::string_view rest = text;
  for (; index > 0; --index) {
    size_t end = rest.find(kSeparator);
    rest = end == rest.npos ? "" : rest.substr(end + 1);
  }
  return rest.substr(0, rest.find(kSeparator));
}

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

void EndJob() {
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
  Fail("MPI reports: %s", text);
}

void Run(Operation operation, const Call& call) {
  if (!call.comm) {
    call.Fail("its communicator was freed, or MPI finalized, before it ran");
  }
  Watched watched(call);
  jaxmpi_checking ? RunChecked(operation, call) : operation(call);
}

}  // namespace jaxmpi
