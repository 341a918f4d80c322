// JAXMPI_CHECK: compares each collective across ranks before it runs.

#ifndef JAXMPI_CHECKS_AGREEMENT_H_
#define JAXMPI_CHECKS_AGREEMENT_H_

#include <cstdint>
#include <span>

#include "core/call.h"

namespace jaxmpi {

// Set at import. The rest of the file is for when it is true.
inline bool checking = false;

void CompareSignatures(const Call& call);

// Fails unless each rank sends us as many rows as we expect of it.
void CompareCounts(const Call& call, std::span<const int64_t> sent,
                   std::span<const int64_t> expected);

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_AGREEMENT_H_
