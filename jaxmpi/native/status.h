// The MPI.Status objects that receives fill, by slot.

#ifndef JAXMPI_STATUS_H_
#define JAXMPI_STATUS_H_

#include <cstdint>

#include "mpi_api.h"

namespace jaxmpi {

// Does nothing for slot 0, or if the object is gone.
void FillStatus(int32_t slot, const Status& status);

}  // namespace jaxmpi

#endif  // JAXMPI_STATUS_H_
