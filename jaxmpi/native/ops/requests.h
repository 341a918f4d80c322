// The non-blocking messages in flight, by id.
//
// Each has a buffer of its own, because XLA reuses an operand as soon as the
// handler returns.

#ifndef JAXMPI_OPS_REQUESTS_H_
#define JAXMPI_OPS_REQUESTS_H_

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/buffer.h"
#include "core/call.h"
#include "core/transfer.h"
#include "ops/parcel.h"

namespace jaxmpi {

// The name and the source of a call, which may outlive its program.
using Poster = std::tuple<std::string, std::string>;

struct Request {
  const Communicator* comm;
  Channel channel;
  Wrapping wrapping;
  bool incoming;
  int64_t bytes;  // Of the data.
  Buffer buffer;  // Room for a stamp, then the data.
  const Poster* poster = nullptr;
  Envelope envelope{};
  uint64_t order = 0;
  Handle handle{};
  bool complete = false;
  Receipt receipt{};
  std::optional<uint64_t> label{};

  char* data() const { return buffer.data() + sizeof(Stamp); }

  // What MPI is given.
  Array wire(const Array& like) const {
    if (wrapping != Wrapping::kStamped) {
      return {data(), like.row, like.width, like.type};
    }
    return {buffer.data(), bytes + int64_t{sizeof(Stamp)}, 1, mpi.BYTE};
  }
};

// Any thread may test a request, so the next four functions need this lock.
inline std::mutex request_mutex;

// Writes its id in `ticket`. It stays in place until it is closed.
Request& OpenRequest(const Call& call, Request request, Envelope& ticket);
Request& FindRequest(const Call& call, const Envelope& ticket, bool incoming);
bool IsComplete(Request& request);
Request CloseRequest(Request& request);

uint64_t RequestsPosted();

bool HasRequests(const Communicator& comm);

// Adds the long messages that are not complete.
void ListRequests(std::vector<Transfer>& transfers);

// Prints the requests that were never waited for, and returns whether any was.
bool ReportRequests();

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_REQUESTS_H_
