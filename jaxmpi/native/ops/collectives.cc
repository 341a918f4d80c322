// Collectives that only move data.

#include <algorithm>
#include <cmath>
#include <vector>

#include "checks/ledger.h"
#include "core/extent.h"
#include "core/huge_pages.h"
#include "core/zero_marks.h"
#include "ops/operations.h"
#include "ops/polled.h"

namespace jaxmpi {

void Allgather(const Call& c) {
  Extent row(c, c.in());
  c.Check(mpi.Allgather(c.in().data, row.count, row.type, c.out().data,
                        row.count, row.type, c.handle()));
}

void Alltoall(const Call& c) {
  Extent row(c, c.in(), c.in().count / c.comm->size);
  c.Check(PolledIfShort(c, mpi.Alltoall, mpi.Ialltoall, c.in().data, row.count,
                        row.type, c.out().data, row.count, row.type));
}

void Barrier(const Call& c) { c.Check(mpi.Barrier(c.handle())); }

void Bcast(const Call& c, int64_t root) {
  FillResult(c.in(), c.out());
  MoveToHugePagesSometimes(c.out());
  Extent row(c, c.out());
  c.Check(PolledIfShort(c, mpi.Bcast, mpi.Ibcast, c.out().data, row.count,
                        row.type, root));
}

void Gather(const Call& c, int64_t root) {
  Extent row(c, c.in());
  c.Check(mpi.Gather(c.in().data, row.count, row.type, c.out().data, row.count,
                     row.type, root, c.handle()));
}

void Scatter(const Call& c, int64_t root) {
  Extent row(c, c.out());
  c.Check(mpi.Scatter(c.in().data, row.count, row.type, c.out().data, row.count,
                      row.type, root, c.handle()));
}

// Only the ledger sees it.
void Nothing(const Call&) {}

void Compare(const Call& c, Counts sizes, int64_t bits) {
  if (c.comm->size == 1) return;
  EnterShared(c, Fingerprints(c.in(), sizes), std::exp2(-bits));
}

void Copy(const Call& c) {
  for (size_t i = 0; i < c.inputs.size(); ++i) {
    std::copy_n(c.inputs[i].data, c.inputs[i].bytes(), c.outputs[i].data);
  }
}

// A collective with one message a rank, so no receive of the user's can see it.
void Shift(const Call& c, int64_t by) {
  int64_t size = c.comm->size;
  int dest = c.comm->rank + by, source = c.comm->rank - by;
  Extent row(c, c.in());
  thread_local std::vector<int> table;
  table.assign(3 * size, 0);
  int *sends = &table[0], *receives = &table[size], *offsets = &table[2 * size];
  if (0 <= dest && dest < size) sends[dest] = row.count;
  if (0 <= source && source < size) {
    receives[source] = row.count;
  } else {
    GiveZeros(c);
  }
  c.Check(mpi.Alltoallv(c.in().data, sends, offsets, row.type, c.out().data,
                        receives, offsets, row.type, c.handle()));
}

}  // namespace jaxmpi
