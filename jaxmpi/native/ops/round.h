// The messages of a collective in which a rank talks only to some others.
//
// They go on a private duplicate of COMM_WORLD, under a tag from the key of the
// call's communicator, so no receive of the user's can match one.

#ifndef JAXMPI_OPS_ROUND_H_
#define JAXMPI_OPS_ROUND_H_

#include <cstdint>
#include <vector>

#include "core/call.h"

namespace jaxmpi {

class Round {
 public:
  explicit Round(const Call& call) : call_(call) {}
  Round(const Round&) = delete;

  // `lane`, which is 0 or 1, tells apart two messages between the same ranks.
  void Receive(int rank, void* data, int64_t bytes, int lane = 0);
  void Send(int rank, const void* data, int64_t bytes, int lane = 0);

  // Waits for all that were posted.
  void Wait();

 private:
  struct Posted {
    Handle request;
    int rank;
  };

  int WorldRank(int rank) const;
  int Tag(int lane) const;

  const Call& call_;
  static thread_local std::vector<Posted> posted_;
};

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_ROUND_H_
