// What Python says of communicators, and of mpi4py's own collectives on them.

#ifndef JAXMPI_ENTRY_COMMUNICATORS_H_
#define JAXMPI_ENTRY_COMMUNICATORS_H_

#include <memory>
#include <vector>

#include "core/communicator.h"

namespace jaxmpi {

// Those that have not been freed, whether or not they have an id.
std::vector<std::shared_ptr<Communicator>> LiveCommunicators();

}  // namespace jaxmpi

#endif  // JAXMPI_ENTRY_COMMUNICATORS_H_
