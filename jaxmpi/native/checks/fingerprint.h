// A few numbers by which ranks can tell that two arrays agree, up to rounding.

#ifndef JAXMPI_CHECKS_FINGERPRINT_H_
#define JAXMPI_CHECKS_FINGERPRINT_H_

#include <cstdint>
#include <span>
#include <vector>

#include "core/call.h"

namespace jaxmpi {

struct Fingerprint {
  // A sum with random weights. It changes by about the norm of a change.
  double projection = 0;
  double norm = 0;
};

// One for each leaf of an array of rows, in which the leaves have these sizes.
// Its elements are float, double, or complex numbers of those.
std::vector<Fingerprint> Fingerprints(const Array& array,
                                      std::span<const int64_t> sizes);

// How far apart two arrays are, as a fraction of their norm.
double Distance(const Fingerprint& a, const Fingerprint& b);

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_FINGERPRINT_H_
