// Compares the collectives of all ranks, without delaying any.
//
// A call only adds an entry to its communicator's ledger. The watchdog sends
// the new entries to the rank before this one, and compares those that come
// from the rank after it.

#ifndef JAXMPI_CHECKS_LEDGER_H_
#define JAXMPI_CHECKS_LEDGER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "checks/fingerprint.h"
#include "core/call.h"

namespace jaxmpi {

// Communicators with one key share a ledger.
std::shared_ptr<Ledger> OpenLedger(std::shared_ptr<const Group> group);
void CloseLedger(Ledger& ledger);

// Enters a collective that is about to run, and returns its number.
int64_t Enter(const Call& call);

// Adds a value that all ranks must share, to a fraction `tolerance` of it.
void EnterShared(const Call& call, std::span<const Fingerprint> leaves,
                 double tolerance);

// Whether ranks may give one call different numbers. That is so once two
// communicators with one key have been open together, as threads may use them.
bool IsAmbiguous(Ledger& ledger);

struct Entered {
  uint64_t key;
  int64_t calls;
};

// How many collectives this rank has entered, on each communicator.
std::vector<Entered> CallsEntered();

// The functions below are for one thread at a time, and end the job at a fault.

void SendEntries();
void CompareEntries();

// Once no more can come: looks for a call that only one of two ranks made.
void CompareLastEntries();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_LEDGER_H_
