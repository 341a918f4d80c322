// Messages of more elements than MPI's int can count.

#ifndef JAXMPI_CORE_EXTENT_H_
#define JAXMPI_CORE_EXTENT_H_

#include <algorithm>
#include <cstdint>

#include "core/call.h"

// The most elements in one count. Tests lower it.
JAXMPI_EXPORT int64_t jaxmpi_max_count;

namespace jaxmpi {

// `elements` of an array as a count and a datatype. A long run becomes one
// element of a derived datatype.
class Extent {
 public:
  Extent(const Call& call, const Array& array, int64_t elements)
      : Extent(call, array, elements, elements > jaxmpi_max_count) {}
  Extent(const Call& call, const Array& array)
      : Extent(call, array, array.count) {}
  // The same, but as one element whatever its length if `whole`.
  Extent(const Call& call, const Array& array, int64_t elements, bool whole)
      : count(elements), type(array.type) {
    if (whole) Derive(call, array, elements);
  }
  Extent(const Extent&) = delete;
  ~Extent() {
    if (derived_) mpi.Type_free(&type);
  }

  int count;
  Handle type;

 private:
  void Derive(const Call& call, const Array& array, int64_t elements);
  bool derived_ = false;
};

// Calls f(first element, count) on pieces that an int can count, at least once.
// Reductions need this, as MPI's own take no derived datatype.
template <typename F>
void InPieces(int64_t elements, F f) {
  int64_t first = 0;
  do {
    f(first, static_cast<int>(std::min(elements - first, jaxmpi_max_count)));
    first += jaxmpi_max_count;
  } while (first < elements);
}

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_EXTENT_H_
