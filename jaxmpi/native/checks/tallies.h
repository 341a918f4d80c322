// Checks that the counts of an alltoallv agree between every two ranks.
//
// Each rank adds up a hash of each block that it sends, and takes away one of
// each that it expects. The watchdogs send these residues to rank 0, where they
// must cancel. If they do not, all ranks exchange the counts themselves.

#ifndef JAXMPI_CHECKS_TALLIES_H_
#define JAXMPI_CHECKS_TALLIES_H_

#include <cstdint>
#include <span>

#include "core/call.h"

namespace jaxmpi {

void Tally(const Call& call, std::span<const int64_t> sent,
           std::span<const int64_t> expected);

// These are for one thread at a time, and the second ends the job at a fault.
void SendTallies();
void CompareTallies();

// Takes part in a recount, if rank 0 has asked for one.
void Recount();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_TALLIES_H_
