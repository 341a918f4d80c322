// Collectives that combine data.

#include <algorithm>
#include <functional>
#include <vector>

#include "core/extent.h"
#include "ops/operations.h"

namespace jaxmpi {
namespace {

// MPI's own MAX and MIN keep or drop a NaN according to the order of the ranks.
template <typename T, typename Better>
Handle KeepingNan(const Call& c) {
  static const Handle op = [&] {
    Combiner combine = [](void* in, void* inout, int* count, void*) {
      const T* a = static_cast<T*>(in);
      T* b = static_cast<T*>(inout);
      for (int i = 0, n = *count; i < n; ++i) {
        bool take = Better()(a[i], b[i]) | (a[i] != a[i]);  // With no branch.
        b[i] = take ? a[i] : b[i];
      }
    };
    Handle created;
    c.Check(mpi.Op_create(combine, /*commute=*/1, &created));
    return created;
  }();
  return op;
}

template <typename Better>
Handle Extremum(const Call& c, Handle builtin) {
  if (c.in().type.bits == mpi.FLOAT.bits) return KeepingNan<float, Better>(c);
  if (c.in().type.bits == mpi.DOUBLE.bits) return KeepingNan<double, Better>(c);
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
  ReduceRow(c, row, c.comm->rank == root ? c.out().data : nullptr, elements,
            [&](void* source, void* result, int count) {
              return mpi.Reduce(source, result, count, c.in().type, op, root,
                                c.comm->handle);
            });
}

template <typename F>
void ReduceEverywhere(const Call& c, Handle op, const F& function) {
  ReduceRow(c, c.in().data, c.out().data, c.in().count,
            [&](void* source, void* result, int count) {
              return function(source, result, count, c.in().type, op,
                              c.comm->handle);
            });
}

}  // namespace

void Allreduce(const Call& c, Reducer reducer) {
  ReduceEverywhere(c, Op(c, reducer), mpi.Allreduce);
}

void Scan(const Call& c, Reducer reducer) {
  ReduceEverywhere(c, Op(c, reducer), mpi.Scan);
}

void Reduce(const Call& c, Reducer reducer, int64_t root) {
  ReduceTo(c, Op(c, reducer), root, c.in().data, c.in().count);
}

void ReduceScatter(const Call& c, Reducer reducer) {
  if (c.in().count <= jaxmpi_max_count) {
    c.Check(mpi.Reduce_scatter_block(c.in().data, c.out().data, c.out().count,
                                     c.in().type, Op(c, reducer),
                                     c.comm->handle));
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
                               c.in().type, mpi.SUM, c.comm->handle));
    return;
  }
  char* block = c.in().data;
  for (int root = 0; root < c.comm->size; ++root) {
    ReduceTo(c, mpi.SUM, root, block, counts[root] * c.in().row);
    block += counts[root] * c.in().row * c.in().width;
  }
}

}  // namespace jaxmpi
