// Every operation. Each is the handler of the Python class of the same name.

#ifndef JAXMPI_OPERATIONS_H_
#define JAXMPI_OPERATIONS_H_

#include "call.h"

#define JAXMPI_OPERATIONS(X)                                                 \
  X(Allgather) X(Alltoall) X(Barrier) X(Bcast) X(Gather) X(Scatter) X(Shift) \
  X(Allreduce) X(Reduce) X(ReduceScatter) X(Scan) X(Copy)                    \
  X(Allgatherv) X(Alltoallv) X(Gatherv) X(Scatterv) X(SumScatterv)           \
  X(Recv) X(Send) X(Sendrecv)                                                \
  X(Irecv) X(Isend) X(Span) X(WaitRecv) X(WaitSend)

namespace jaxmpi {

#define X(name) void name(const Call& call);
JAXMPI_OPERATIONS(X)
#undef X

}  // namespace jaxmpi

#endif  // JAXMPI_OPERATIONS_H_
