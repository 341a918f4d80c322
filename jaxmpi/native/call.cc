#include "call.h"

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace jaxmpi {

void Call::Fail(const char* format, ...) const {
  static constexpr const char* kRoles[] = {"", " (tangent)", " (backward pass)",
                                           " (replay)"};
  char cause[2048];
  va_list args;
  va_start(args, format);
  std::vsnprintf(cause, sizeof(cause), format, args);
  va_end(args);
  char world[48] = "";
  if (comm && comm->rank != mpi.world_rank) {
    std::snprintf(world, sizeof(world), " (%d in COMM_WORLD)", mpi.world_rank);
  }
  std::fprintf(stderr, "jaxmpi.%.*s%s on rank %d%s: %s\n",
               static_cast<int>(name.size()), name.data(),
               kRoles[static_cast<int>(role)],
               comm ? comm->rank : mpi.world_rank, world, cause);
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
