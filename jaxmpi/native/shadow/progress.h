// A thread that moves messages on while this rank is busy with something else.
//
// Between posting a message and waiting for it, a rank may enter a collective.
// A peer that blocks until its derivative is taken in, or until a held receive
// is matched, would then never join it. The first call that makes this possible
// starts the thread.

#ifndef JAXMPI_SHADOW_PROGRESS_H_
#define JAXMPI_SHADOW_PROGRESS_H_

namespace jaxmpi {

// Moves messages on without waiting. Returns whether any was under way.
bool Progress();

void StartProgress();
void StopProgress();

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_PROGRESS_H_
