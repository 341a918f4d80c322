// A thread that moves messages on while this rank is busy with something else.
//
// Between posting a message and waiting for it, a rank may enter a collective.
// A peer that blocks until its derivative is taken in would then never join it.
// Python starts the thread when it first lowers such a call.

#ifndef JAXMPI_SHADOW_PROGRESS_H_
#define JAXMPI_SHADOW_PROGRESS_H_

namespace jaxmpi {

void StopProgress();

}  // namespace jaxmpi

#endif  // JAXMPI_SHADOW_PROGRESS_H_
