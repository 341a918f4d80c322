#include "core/extent.h"

#include <vector>

int64_t jaxmpi_max_count = int64_t{1} << 30;

namespace jaxmpi {

void Extent::Derive(const Call& call, const Array& array, int64_t elements) {
  std::vector<int> lengths;
  std::vector<intptr_t> offsets;
  InPieces(elements, [&](int64_t first, int length) {
    lengths.push_back(length);
    offsets.push_back(first * array.width);
  });
  call.Check(mpi.Type_create_hindexed(lengths.size(), lengths.data(),
                                      offsets.data(), array.type, &type));
  call.Check(mpi.Type_commit(&type));
  count = 1;
  derived_ = true;
}

}  // namespace jaxmpi
