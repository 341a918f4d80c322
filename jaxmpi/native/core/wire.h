// The values that both Python and C++ read.
//
// _runtime/wire.py declares and explains each of them, and tests/wire_test.py
// fails if the two differ.

#ifndef JAXMPI_CORE_WIRE_H_
#define JAXMPI_CORE_WIRE_H_

#include <cstdint>

namespace jaxmpi {

enum class Role : int64_t { kPrimal, kTangent, kBackward, kReplay };

enum class Channel : int64_t { kPlain, kNumbered, kShadow, kReversed };

enum class Reducer : int64_t {
  kSum,
  kProd,
  kMax,
  kMin,
  kBand,
  kBor,
  kBxor,
  kLand,
  kLor,
  kLxor,
};

struct Envelope {
  int32_t peer;
  int32_t tag;
  int32_t id_low;
  int32_t id_high;
  int32_t status;
  int32_t request;
};

struct Form {
  int64_t comm;
  int64_t size;
  int64_t rank;
  int64_t role;
  int64_t inputs;
  int64_t outputs;
  int64_t digest;
  int64_t collective;
  int64_t follows;
  int64_t numbered;
  int64_t sends_flags;
};

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_WIRE_H_
