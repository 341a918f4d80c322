// Tells whether a thread of this process could still make a call.
//
// One that computes, sleeps or reads could. One that waits for a lock with no
// time limit, or for a result of JAX's, cannot until another thread acts.

#ifndef JAXMPI_CHECKS_IDLENESS_H_
#define JAXMPI_CHECKS_IDLENESS_H_

#include <set>
#include <span>

namespace jaxmpi {

// Takes the threads that exist now, and are not Python's, for MPI's helpers.
void NoteHelperThreads(std::span<const int> python_threads);

bool IsXlasThread(int thread);

// Whether all threads but `callers` have been idle since the last time that
// this was asked. Where Linux does not show that, they have not.
bool OthersAreIdle(const std::set<int>& callers);

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_IDLENESS_H_
