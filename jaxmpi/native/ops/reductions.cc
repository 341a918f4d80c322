// Collectives that combine data.

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <optional>
#include <type_traits>
#include <vector>

#include "core/buffer.h"
#include "core/extent.h"
#include "core/huge_pages.h"
#include "ops/operations.h"
#include "ops/polled.h"

namespace jaxmpi {
namespace {

// Orders floats by their bits, in which -0 is less than 0, and subnormals stay
// apart even on XLA's threads. So all ranks get the same bits, in any order.
template <typename T, typename Better>
T Best(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return Better()(a, b) ? a : b;
  } else {
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    auto rank = [](T x) {
      Bits bits = std::bit_cast<Bits>(x);
      return bits < 0 ? bits ^ std::numeric_limits<Bits>::max() : bits;
    };
    T best = Better()(rank(a), rank(b)) ? a : b;
    return std::isunordered(a, b) ? std::numeric_limits<T>::quiet_NaN() : best;
  }
}

template <typename T, typename Better>
Handle OwnExtremum(const Call& c) {
  static const Handle op = [&] {
    Combiner combine = [](void* in, void* inout, int* count, void*) {
      const T* a = static_cast<T*>(in);
      T* b = static_cast<T*>(inout);
      for (int i = 0, n = *count; i < n; ++i) {
        b[i] = Best<T, Better>(a[i], b[i]);
      }
    };
    Handle created;
    c.Check(mpi.Op_create(combine, /*commute=*/1, &created));
    return created;
  }();
  return op;
}

// MPI's own MAX and MIN keep or drop a NaN according to the order of the ranks,
// and those of MPICH 4.0.2 take unsigned integers for signed (its issue 6083).
template <typename Better>
Handle Extremum(const Call& c, Handle builtin) {
  uintptr_t type = c.in().type.bits;
  if (type == mpi.FLOAT.bits) return OwnExtremum<float, Better>(c);
  if (type == mpi.DOUBLE.bits) return OwnExtremum<double, Better>(c);
  if (type == mpi.UINT32_T.bits) return OwnExtremum<uint32_t, Better>(c);
  if (type == mpi.UINT64_T.bits) return OwnExtremum<uint64_t, Better>(c);
  return builtin;
}

Handle Op(const Call& c, Reducer reducer) {
  switch (reducer) {
    case Reducer::kSum: return mpi.SUM;
    case Reducer::kProd: return mpi.PROD;
    case Reducer::kMax: return Extremum<std::greater<>>(c, mpi.MAX);
    case Reducer::kMin: return Extremum<std::less<>>(c, mpi.MIN);
    // The logical operations only ever get booleans.
    case Reducer::kBand:
    case Reducer::kLand: return mpi.BAND;
    case Reducer::kBor:
    case Reducer::kLor: return mpi.BOR;
    case Reducer::kBxor:
    case Reducer::kLxor: return mpi.BXOR;
  }
  c.Fail("unknown reduction %d", static_cast<int>(reducer));
}

// Calls reduce(source, result, count) on each piece of one row. Where this rank
// gets no result, `out` is null.
template <typename F>
void ReduceRow(const Call& c, char* in, char* out, int64_t elements, F reduce) {
  InPieces(elements, [&](int64_t first, int count) {
    int64_t offset = first * c.in().width;
    void* source = out && in == out ? reinterpret_cast<void*>(mpi.IN_PLACE.bits)
                                    : in + offset;
    c.Check(reduce(source, out ? out + offset : nullptr, count));
  });
}

void ReduceTo(const Call& c, Handle op, int root, char* row, int64_t elements) {
  // In place, MPICH 4.0 crashes at any root but 0 (its issue 6540).
  std::optional<Buffer> copy;
  if (root != 0 && c.comm->rank == root && row == c.out().data) {
    int64_t bytes = elements * c.in().width;
    row = std::copy_n(row, bytes, copy.emplace(bytes).data()) - bytes;
  }
  ReduceRow(c, row, c.comm->rank == root ? c.out().data : nullptr, elements,
            [&](void* source, void* result, int count) {
              return mpi.Reduce(source, result, count, c.in().type, op, root,
                                c.handle());
            });
}

}  // namespace

void Allreduce(const Call& c, Reducer reducer) {
  // MPI asks that all ranks work in place, or none.
  FillResult(c.in(), c.out());
  MoveToHugePagesSometimes(c.out());
  Handle op = Op(c, reducer);
  ReduceRow(c, c.out().data, c.out().data, c.in().count,
            [&](void* source, void* result, int count) {
              return PolledIfShort(c, mpi.Allreduce, mpi.Iallreduce, source,
                                   result, count, c.in().type, op);
            });
}

void Scan(const Call& c, Reducer reducer) {
  Handle op = Op(c, reducer);
  ReduceRow(c, c.in().data, c.out().data, c.in().count,
            [&](void* source, void* result, int count) {
              return mpi.Scan(source, result, count, c.in().type, op,
                              c.handle());
            });
}

void Reduce(const Call& c, Reducer reducer, int64_t root) {
  ReduceTo(c, Op(c, reducer), root, c.in().data, c.in().count);
}

void ReduceScatter(const Call& c, Reducer reducer) {
  if (c.in().count <= jaxmpi_max_count) {
    c.Check(mpi.Reduce_scatter_block(c.in().data, c.out().data, c.out().count,
                                     c.in().type, Op(c, reducer), c.handle()));
    return;
  }
  for (int root = 0; root < c.comm->size; ++root) {
    ReduceTo(c, Op(c, reducer), root, c.in().data + root * c.out().bytes(),
             c.out().count);
  }
}

void SumScatterv(const Call& c, Counts counts) {
  if (c.in().count <= jaxmpi_max_count) {
    std::vector<int> lengths(c.comm->size);
    for (int r = 0; r < c.comm->size; ++r) lengths[r] = counts[r] * c.in().row;
    c.Check(mpi.Reduce_scatter(c.in().data, c.out().data, lengths.data(),
                               c.in().type, mpi.SUM, c.handle()));
    return;
  }
  char* block = c.in().data;
  for (int root = 0; root < c.comm->size; ++root) {
    ReduceTo(c, mpi.SUM, root, block, counts[root] * c.in().row);
    block += counts[root] * c.in().row * c.in().width;
  }
}

}  // namespace jaxmpi
