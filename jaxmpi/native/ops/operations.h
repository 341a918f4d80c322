// Every operation. Each is the handler of the Python class of the same name.
//
// A parameter takes the field of that class that has the same name. Its type is
// bool, int64_t, Counts, Text or an enum of core/wire.h, and XLA checks it.

#ifndef JAXMPI_OPS_OPERATIONS_H_
#define JAXMPI_OPS_OPERATIONS_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "core/call.h"

// X(name, parameters...)
#define JAXMPI_OPERATIONS(X)                                \
  X(Allgather)                                              \
  X(Alltoall)                                               \
  X(Barrier)                                                \
  X(Bcast, int64_t root)                                    \
  X(Gather, int64_t root)                                   \
  X(Scatter, int64_t root)                                  \
  X(Shift, int64_t by)                                      \
  X(Nothing)                                                \
  X(Compare, Counts sizes, int64_t bits)                    \
  X(Copy)                                                   \
  X(Allreduce, Reducer reducer)                             \
  X(Reduce, Reducer reducer, int64_t root)                  \
  X(ReduceScatter, Reducer reducer)                         \
  X(Scan, Reducer reducer)                                  \
  X(SumScatterv, Counts counts)                             \
  X(Allgatherv, Counts counts)                              \
  X(Alltoallv, Counts sendcounts, Counts recvcounts)        \
  X(Gatherv, int64_t root, Counts counts)                   \
  X(Scatterv, int64_t root, Counts counts)                  \
  X(Neighbours, Counts outgoing, Counts incoming)           \
  X(AlltoallBoxes, Counts outgoing, Counts incoming)        \
  X(Halo, Counts plan, bool backward)                       \
  X(CountRoutes, int64_t capacity)                          \
  X(Route, bool backward)                                   \
  X(Recv, Channel channel, bool last)                       \
  X(Send, Channel channel, bool last, bool detached)        \
  X(Sendrecv, Text second_signature, int64_t second_digest) \
  X(Span, bool opens)                                       \
  X(Irecv, Channel channel, bool alone)                     \
  X(Isend, Channel channel)                                 \
  X(WaitRecv, Channel channel)                              \
  X(WaitSend)

namespace jaxmpi {

using Counts = std::span<const int64_t>;
using Text = std::string_view;

#define X(name, ...) void name(const Call& c __VA_OPT__(, ) __VA_ARGS__);
JAXMPI_OPERATIONS(X)
#undef X

}  // namespace jaxmpi

#endif  // JAXMPI_OPS_OPERATIONS_H_
