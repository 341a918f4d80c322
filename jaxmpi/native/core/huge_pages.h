// Asks Linux for huge pages, on which MPI moves large arrays faster. NumPy does
// so for its own arrays, but XLA does not. A kernel may ignore the advice.

#ifndef JAXMPI_CORE_HUGE_PAGES_H_
#define JAXMPI_CORE_HUGE_PAGES_H_

#include "core/call.h"

namespace jaxmpi {

// For a result that XLA has mapped afresh, and that nothing has written yet.
void PrepareHugePages(const Array& array);

// For an array that a call rewrites in place, perhaps at each step of a loop.
// Moving it to huge pages costs a copy, so only one call in many does that.
void MoveToHugePagesSometimes(const Array& array);

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_HUGE_PAGES_H_
