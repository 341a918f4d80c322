#include "mpi/api.h"

#include <dlfcn.h>

namespace jaxmpi {

Mpi mpi;

int Status::source() const { return words[mpi.status_source_word]; }

int Status::tag() const { return words[mpi.status_tag_word]; }

int64_t Status::bytes() const {
  int64_t count = 0;
  mpi.Get_elements_x(this, mpi.BYTE, &count);
  return count;
}

// Fills `mpi` from mpi4py's extension module. Returns null, or what is missing.
JAXMPI_EXPORT const char* jaxmpi_load(const char* module,
                                      int64_t (*constant)(const char*)) {
  void* library = dlopen(module, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return module;
  // The dynamic linker's order, so that a preloaded profiler sees our calls.
  auto find = [&](const char* name) {
    void* address = dlsym(RTLD_DEFAULT, name);
    return address ? address : dlsym(library, name);
  };
#define X(name, ...)                     \
  mpi.name.address = find("MPI_" #name); \
  if (!mpi.name.address) return "MPI_" #name;
  JAXMPI_FUNCTIONS(X)
#undef X
#define X(name) mpi.name.bits = constant(#name);
  JAXMPI_HANDLES(X)
#undef X
#define X(name) mpi.name = constant(#name);
  JAXMPI_INTEGERS(X)
#undef X
  return nullptr;
}

}  // namespace jaxmpi
