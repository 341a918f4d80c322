#include "core/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>

namespace jaxmpi {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which old headers lack.
constexpr unsigned kCallsForEachMove = 23;  // Prime, as arrays may take turns.

void Advise(const Array& array, int advice) {
  auto start = reinterpret_cast<uintptr_t>(array.data);
  uintptr_t first = (start + kHugePage - 1) & -kHugePage;
  uintptr_t end = (start + array.bytes()) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, advice);
}

}  // namespace

void PrepareHugePages(const Array& array) { Advise(array, MADV_HUGEPAGE); }

void MoveToHugePagesSometimes(const Array& array) {
  thread_local unsigned calls = 0;
  if (array.bytes() >= 2 * kHugePage && ++calls % kCallsForEachMove == 0) {
    Advise(array, kCollapse);
  }
}

}  // namespace jaxmpi
