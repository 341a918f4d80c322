#include "checks/fingerprint.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/hash.h"

namespace jaxmpi {
namespace {

constexpr int64_t kBlock = 512, kLanes = 8;

// From 0.5 to 1.5, of either sign.
constexpr double Weight(uint64_t stream, uint64_t index) {
  uint64_t bits = Mix(stream, index);
  return (0.5 + (bits >> 11) * 0x1p-53) * (bits & 1 ? 1 : -1);
}

constexpr auto kWeights = [] {
  std::array<double, kBlock> weights{};
  for (int64_t i = 0; i < kBlock; ++i) weights[i] = Weight(1, i);
  return weights;
}();

// An element's weight is that of its place in a block, times the block's own.
// `sum.norm` gets the sum of the squares.
template <typename T>
void Add(const T* x, int64_t count, uint64_t& blocks, Fingerprint& sum) {
  for (; count > 0; x += kBlock, count -= kBlock) {
    int64_t length = std::min(count, kBlock), i = 0;
    double dots[kLanes] = {}, squares[kLanes] = {};
    auto add = [&](int64_t at, int64_t lane) {
      double value = x[at];
      dots[lane] += kWeights[at] * value;
      squares[lane] += value * value;
    };
    for (; i + kLanes <= length; i += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) add(i + lane, lane);
    }
    for (; i < length; ++i) add(i, 0);
    sum.projection += Weight(2, blocks++) * std::reduce(dots, dots + kLanes);
    sum.norm += std::reduce(squares, squares + kLanes);
  }
}

template <typename T>
std::vector<Fingerprint> OfReals(const Array& array,
                                 std::span<const int64_t> sizes) {
  std::vector<Fingerprint> sums(sizes.size());
  std::vector<uint64_t> blocks(sizes.size());
  int64_t parts = array.width / sizeof(T);
  auto* x = reinterpret_cast<const T*>(array.data);
  for (const T* end = x + array.count * parts; x < end;) {  // Over a batch.
    for (size_t leaf = 0; leaf < sizes.size(); x += sizes[leaf++] * parts) {
      Add(x, sizes[leaf] * parts, blocks[leaf], sums[leaf]);
    }
  }
  for (Fingerprint& sum : sums) sum.norm = std::sqrt(sum.norm);
  return sums;
}

}  // namespace

std::vector<Fingerprint> Fingerprints(const Array& array,
                                      std::span<const int64_t> sizes) {
  bool single = array.type.bits == mpi.FLOAT.bits ||
                array.type.bits == mpi.C_FLOAT_COMPLEX.bits;
  return single ? OfReals<float>(array, sizes) : OfReals<double>(array, sizes);
}

double Distance(const Fingerprint& a, const Fingerprint& b) {
  constexpr double kUnderflow = 1e-150;  // A smaller norm's square is lost.
  if (!std::isfinite(a.norm) || !std::isfinite(b.norm)) {
    return std::isfinite(a.norm) == std::isfinite(b.norm) ? 0 : INFINITY;
  }
  double change = std::max(std::abs(a.projection - b.projection),
                           std::abs(a.norm - b.norm));
  return change / std::max({a.norm, b.norm, kUnderflow});
}

}  // namespace jaxmpi
