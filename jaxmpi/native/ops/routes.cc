// Sends each row to a rank that is known only at run time.
//
// Under vmap each element of the batch has routes of its own. A cell is one
// element's part of a row.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "core/buffer.h"
#include "core/zero_marks.h"
#include "ops/operations.h"
#include "ops/round.h"

namespace jaxmpi {
namespace {

std::span<int32_t> Integers(const Array& array) {
  return {reinterpret_cast<int32_t*>(array.data),
          static_cast<size_t>(array.count)};
}

// One side of the messages: for each rank its cells, and then any flags.
class Messages {
 public:
  // `each_cell(f)` calls f(rank, cell) on those that travel.
  Messages(const Call& c, int64_t cell_bytes, auto each_cell)
      : starts_(Starts(c, cell_bytes, each_cell)),
        cursors_(starts_),
        buffer_(starts_.back()) {}

  char* data(int rank) const { return buffer_.data() + starts_[rank]; }
  int64_t bytes(int rank) const { return starts_[rank + 1] - starts_[rank]; }

  char* Next(int rank, int64_t bytes) {
    return buffer_.data() + (cursors_[rank] += bytes) - bytes;
  }

 private:
  static std::vector<int64_t> Starts(const Call& c, int64_t cell_bytes,
                                     auto each_cell) {
    std::vector<int64_t> bytes(c.comm->size + 1);
    each_cell([&](int rank, int64_t) { bytes[rank] += cell_bytes; });
    for (int64_t& some : bytes) some += some ? c.leaves.size() : 0;
    std::exclusive_scan(bytes.begin(), bytes.end(), bytes.begin(), int64_t{0});
    return bytes;
  }

  std::vector<int64_t> starts_, cursors_;
  Buffer buffer_;
};

void Move(const Call& c, int64_t bytes, auto each_given, auto each_got) {
  Messages out(c, bytes, each_given), in(c, bytes, each_got);
  Round round(c);
  for (int r = 0; r < c.comm->size; ++r) {
    if (in.bytes(r)) round.Receive(r, in.data(r), in.bytes(r));
  }
  each_given([&](int rank, int64_t cell) {
    std::memcpy(out.Next(rank, bytes), c.in().data + cell * bytes, bytes);
  });
  for (int r = 0; r < c.comm->size; ++r) {
    if (!out.bytes(r)) continue;
    PutFlags(c, c.live, out.Next(r, 0));
    round.Send(r, out.data(r), out.bytes(r));
  }
  std::fill_n(c.out().data, c.out().bytes(), 0);
  round.Wait();
  each_got([&](int rank, int64_t cell) {
    std::memcpy(c.out().data + cell * bytes, in.Next(rank, bytes), bytes);
  });
  for (int r = 0; r < c.comm->size; ++r) {
    if (in.bytes(r)) HearFlags(c, in.Next(r, 0));
  }
}

}  // namespace

void CountRoutes(const Call& c, int64_t capacity) {
  int64_t batch = c.out().row;
  std::span<int32_t> dests = Integers(c.in()), coming = Integers(c.out());
  std::vector<int32_t> going(coming.size() + 1);  // MPI wants an address.
  for (int64_t cell = 0; cell < std::ssize(dests); ++cell) {
    int dest = dests[cell];
    if (dest == mpi.PROC_NULL) continue;
    if (dest < 0 || dest >= c.comm->size) {
      c.Fail("expected dest from 0 to %d, or PROC_NULL, but found %d in row %d",
             c.comm->size - 1, dest, static_cast<int>(cell / batch));
    }
    ++going[dest * batch + (batch == 1 ? 0 : cell % batch)];
  }
  c.Check(mpi.Alltoall(going.data(), batch, mpi.INT32_T, c.out().data, batch,
                       mpi.INT32_T, c.handle()));
  long long needed = 0;
  for (int64_t b = 0; b < batch; ++b) {
    long long rows = 0;
    for (int r = 0; r < c.comm->size; ++r) rows += coming[r * batch + b];
    needed = std::max(needed, rows);
  }
  if (needed > capacity) {
    c.Fail("its capacity is %lld rows, but a capacity of %lld is needed here",
           static_cast<long long>(capacity), needed);
  }
}

void Route(const Call& c, bool backward) {
  PutFlags(c, c.live, c.heard);
  std::span<int32_t> dests = Integers(c.inputs[1]);
  std::span<int32_t> coming = Integers(c.inputs[2]);
  int64_t batch = c.inputs[2].row;
  if (batch == 0) return;
  auto each_at_source = [&](auto f) {
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t cell = b; cell < std::ssize(dests); cell += batch) {
        if (dests[cell] != mpi.PROC_NULL) f(dests[cell], cell);
      }
    }
  };
  auto each_at_dest = [&](auto f) {
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t r = 0, cell = b; r < c.comm->size; ++r) {
        for (int i = 0; i < coming[r * batch + b]; ++i, cell += batch) {
          f(r, cell);
        }
      }
    }
  };
  int64_t bytes = c.in().row / batch * c.in().width;
  if (backward) {
    Move(c, bytes, each_at_dest, each_at_source);
  } else {
    Move(c, bytes, each_at_source, each_at_dest);
  }
}

}  // namespace jaxmpi
