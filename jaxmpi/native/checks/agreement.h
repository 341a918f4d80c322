// JAXMPI_CHECK: ends the job where ranks disagree.

#ifndef JAXMPI_CHECKS_AGREEMENT_H_
#define JAXMPI_CHECKS_AGREEMENT_H_

#include <cstdint>
#include <span>

#include "core/call.h"

namespace jaxmpi {

void StartChecking();

// Only `StartChecking` sets this. The rest of the file is for when it is true.
extern bool checking;

// Compares a collective across ranks, before it runs.
void CompareSignatures(const Call& call);

// Fails unless each rank sends us as many rows as we expect of it.
void CompareCounts(const Call& call, std::span<const int64_t> sent,
                   std::span<const int64_t> expected);

// Remembers the peers of a call that has run, as they may wait for derivatives.
void NotePartners(const Call& call);

// Tells them that we have finished.
void SayGoodbye();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_AGREEMENT_H_
