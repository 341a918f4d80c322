// JAXMPI_CHECK: ends the job where ranks disagree.

#ifndef JAXMPI_CHECK_H_
#define JAXMPI_CHECK_H_

#include <cstdint>

#include "call.h"

JAXMPI_EXPORT bool jaxmpi_checking;

namespace jaxmpi {

// Runs an operation. A collective is first compared across ranks.
void RunChecked(Operation operation, const Call& call);

// Fails unless each rank sends us as many rows as we expect of it.
void CompareCounts(const Call& call, const int64_t* sent,
                   const int64_t* expected);

// How many collectives this rank has entered on the call's communicator.
int32_t CollectivesEntered(const Call& call);

// Tells those who may wait for a derivative from us that we have finished.
void SayGoodbye();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECK_H_
