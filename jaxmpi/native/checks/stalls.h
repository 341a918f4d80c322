// Each rank's part in finding a deadlock: it tells the judge what it waits for.

#ifndef JAXMPI_CHECKS_STALLS_H_
#define JAXMPI_CHECKS_STALLS_H_

#include <vector>

#include "core/transfer.h"

namespace jaxmpi {

// Adds the long messages of the requests that are not complete.
using RequestLister = void (*)(std::vector<Transfer>& transfers);

// Tells the judge of any change, and answers its letters.
void ReportStalls(RequestLister list_requests);

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_STALLS_H_
