#include "core/zero_marks.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace jaxmpi {
namespace {

// The first real number of a leaf in a row.
template <typename Bits>
struct Head {
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);

  bool IsZero(bool negative) const {
    Bits bits;
    std::memcpy(&bits, address, sizeof(bits));
    return bits == (negative ? kSign : 0);
  }

  void SetZero(bool negative) const {
    Bits bits = negative ? kSign : 0;
    std::memcpy(address, &bits, sizeof(bits));
  }

  char* address;
};

template <typename Bits, typename F>
void ForEachHeadOf(const Call& c, const Array& array, F f) {
  for (int64_t row = 0; row < array.count; row += array.row) {
    int64_t at = row;
    for (size_t leaf = 0; leaf < c.leaves.size(); at += c.leaves[leaf++]) {
      if (c.leaves[leaf]) f(leaf, Head<Bits>{array.data + at * array.width});
    }
  }
}

// Calls f(leaf, head). Python marks no float of 8 bits, as some have no -0.
template <typename F>
void ForEachHead(const Call& c, const Array& array, F f) {
  bool complex = array.type.bits == mpi.C_FLOAT_COMPLEX.bits ||
                 array.type.bits == mpi.C_DOUBLE_COMPLEX.bits;
  switch (complex ? array.width / 2 : array.width) {
    case 2: return ForEachHeadOf<uint16_t>(c, array, f);
    case 4: return ForEachHeadOf<uint32_t>(c, array, f);
    case 8: return ForEachHeadOf<uint64_t>(c, array, f);
    default: return;
  }
}

}  // namespace

MarkedOperand::MarkedOperand(Call& c) : array_(c.in()) {
  bool wrong = false;
  ForEachHead(c, array_, [&](size_t leaf, auto head) {
    wrong |= head.IsZero(/*negative=*/c.live[leaf]);
  });
  if (!wrong) return;
  if (array_.data != c.out().data) {
    char* copy = copy_.emplace(array_.bytes()).data();
    std::copy_n(array_.data, array_.bytes(), copy);
    array_.data = copy;
    c.inputs = {&array_, 1};
  }
  ForEachHead(c, array_, [&](size_t leaf, auto head) {
    if (head.IsZero(c.live[leaf])) head.SetZero(!c.live[leaf]);
  });
}

void GiveZeros(const Call& c) {
  std::fill_n(c.out().data, c.out().bytes(), 0);
  if (!c.heard) return;
  ForEachHead(c, c.out(), [](size_t, auto head) { head.SetZero(true); });
}

void Unmark(const Call& c) {
  std::fill_n(c.heard, c.leaves.size(), false);
  ForEachHead(c, c.out(), [&](size_t leaf, auto head) {
    if (head.IsZero(/*negative=*/true)) {
      head.SetZero(/*negative=*/false);
    } else {
      c.heard[leaf] = true;
    }
  });
}

void PutFlags(const Call& c, const bool* flags, void* to) {
  std::copy_n(flags, c.leaves.size(), static_cast<bool*>(to));
}

void HearFlags(const Call& c, const void* from) {
  for (size_t leaf = 0; leaf < c.leaves.size(); ++leaf) {
    c.heard[leaf] |= static_cast<const char*>(from)[leaf] != 0;
  }
}

}  // namespace jaxmpi
