// Mixes integers into 64 bits.

#ifndef JAXMPI_CORE_HASH_H_
#define JAXMPI_CORE_HASH_H_

#include <cstdint>

namespace jaxmpi {

constexpr uint64_t Mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15 + 1;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
  return hash ^ hash >> 32;
}

}  // namespace jaxmpi

#endif  // JAXMPI_CORE_HASH_H_
