#include "call.h"

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace jaxmpi {
namespace {

void Print(const Call& c, const char* format, va_list args) {
  static constexpr const char* kRoles[] = {"", " (tangent)", " (backward pass)",
                                           " (replay)"};
  char cause[8192];
  std::vsnprintf(cause, sizeof(cause), format, args);
  char world[48] = "";
  if (c.comm && c.comm->rank != mpi.world_rank) {
    std::snprintf(world, sizeof(world), " (%d in COMM_WORLD)", mpi.world_rank);
  }
  std::fprintf(stderr, "jaxmpi%s%.*s%s on rank %d%s: %s\n",
               c.name.empty() ? "" : ".", static_cast<int>(c.name.size()),
               c.name.data(), kRoles[static_cast<int>(c.role)],
               c.comm ? c.comm->rank : mpi.world_rank, world, cause);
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
  jaxmpi_abort();
}

void jaxmpi_abort() {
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
  operation(call);
}

}  // namespace jaxmpi
