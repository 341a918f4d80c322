// The MPI.Status objects that receives fill, by id.

#ifndef JAXMPI_CORE_STATUS_H_
#define JAXMPI_CORE_STATUS_H_

#include <cstdint>

#include "mpi/api.h"

namespace jaxmpi {

// Does nothing for id 0, or if the object is gone.
void FillStatus(int32_t id, const Status& status);

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_STATUS_H_
