// A thread that moves the mail while this rank is busy with something else.
//
// Between posting a message and waiting for it, a rank may enter a collective.
// A peer that blocks until its derivative is taken in would then never join it.
// The thread starts when a non-blocking call is first differentiated.

#ifndef JAXMPI_COURIER_H_
#define JAXMPI_COURIER_H_

namespace jaxmpi {

void StopCourier();

}  // namespace jaxmpi

#endif  // JAXMPI_COURIER_H_
