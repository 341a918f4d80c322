// Collectives that move a different number of rows for each rank.

#include <algorithm>
#include <vector>

#include "checks/agreement.h"
#include "checks/tallies.h"
#include "core/extent.h"
#include "ops/operations.h"
#include "ops/round.h"

namespace jaxmpi {
namespace {

// An array cut into a block for each rank. If an int cannot count its elements,
// the unit is a row. Ranks need not agree on that: the elements are the same.
struct Blocks {
  Blocks(const Call& c, const Array& array, Counts rows)
      : row(c, array, array.row, array.count > jaxmpi_max_count),
        counts(c.comm->size),
        offsets(c.comm->size) {
    if (array.count == 0) return;
    for (int r = 0, offset = 0; r < c.comm->size; offset += counts[r++]) {
      counts[r] = rows[r] * row.count;
      offsets[r] = offset;
    }
  }

  Extent row;
  std::vector<int> counts, offsets;
};

}  // namespace

void Allgatherv(const Call& c, Counts counts) {
  Blocks all(c, c.out(), counts);
  c.Check(mpi.Allgatherv(c.in().data, all.counts[c.comm->rank], all.row.type,
                         c.out().data, all.counts.data(), all.offsets.data(),
                         all.row.type, c.handle()));
}

void Gatherv(const Call& c, int64_t root, Counts counts) {
  Extent mine(c, c.in());
  Blocks all(c, c.out(), counts);
  c.Check(mpi.Gatherv(c.in().data, mine.count, mine.type, c.out().data,
                      all.counts.data(), all.offsets.data(), all.row.type, root,
                      c.handle()));
}

void Scatterv(const Call& c, int64_t root, Counts counts) {
  Blocks all(c, c.in(), counts);
  Extent mine(c, c.out());
  c.Check(mpi.Scatterv(c.in().data, all.counts.data(), all.offsets.data(),
                       all.row.type, c.out().data, mine.count, mine.type, root,
                       c.handle()));
}

void Alltoallv(const Call& c, Counts sendcounts, Counts recvcounts) {
  (checking ? CompareCounts : Tally)(c, sendcounts, recvcounts);
  Blocks sent(c, c.in(), sendcounts), received(c, c.out(), recvcounts);
  c.Check(mpi.Alltoallv(c.in().data, sent.counts.data(), sent.offsets.data(),
                        sent.row.type, c.out().data, received.counts.data(),
                        received.offsets.data(), received.row.type,
                        c.handle()));
}

void Neighbours(const Call& c, Counts outgoing, Counts incoming) {
  int64_t row = c.in().row * c.in().width;
  auto each = [&](Counts messages, char* data, auto f) {
    for (size_t i = 0; i < messages.size();
         data += messages[i + 1] * row, i += 2) {
      f(messages[i], data, messages[i + 1] * row);
    }
  };
  Round round(c);
  char *own_source = nullptr, *own_target = nullptr;
  int64_t own_bytes = 0;
  each(incoming, c.out().data, [&](int rank, char* data, int64_t bytes) {
    if (rank != c.comm->rank) return round.Receive(rank, data, bytes);
    own_target = data;
  });
  each(outgoing, c.in().data, [&](int rank, char* data, int64_t bytes) {
    if (rank != c.comm->rank) return round.Send(rank, data, bytes);
    own_source = data;
    own_bytes = bytes;
  });
  if (own_source && own_target) std::copy_n(own_source, own_bytes, own_target);
  round.Wait();
}

}  // namespace jaxmpi
