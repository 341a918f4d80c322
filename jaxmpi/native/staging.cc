// The way in for a host callback, which has copies of a device's arrays.

#include <map>
#include <string_view>

#include "operations.h"

namespace jaxmpi {

// `spec` is as in handlers.cc. An envelope that the operation lacks is null.
JAXMPI_EXPORT void jaxmpi_run(const char* handler, const char* label,
                              const int64_t* spec, const Array* in,
                              const Array* out, const Envelope* first,
                              const Envelope* second, Envelope* matched) {
#define X(name) {#name, name},
  static const auto& operations =
      *new std::map<std::string_view, Operation>{JAXMPI_OPERATIONS(X)};
#undef X
  Run(operations.at(handler),
      {{label}, static_cast<Role>(spec[1]), FindCommunicator(spec[0]), spec + 2,
       *in, *out, {first, second}, matched});
}

}  // namespace jaxmpi
