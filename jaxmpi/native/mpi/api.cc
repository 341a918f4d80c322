#include "mpi/api.h"

#include <dlfcn.h>
#include <link.h>

namespace jaxmpi {
namespace {

bool LoadedBefore(void* address, void* library) {
  Dl_info info;
  void* owner = nullptr;
  link_map* map = nullptr;
  if (!dladdr1(address, &info, &owner, RTLD_DL_LINKMAP)) return false;
  dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  while (map && map != owner) map = map->l_prev;
  return map;
}

}  // namespace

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
  // As mpi4py itself was linked. A preloaded profiler then sees our calls, and
  // a library that came later cannot take them.
  auto find = [&](const char* name) {
    void* address = dlsym(RTLD_DEFAULT, name);
    return LoadedBefore(address, library) ? address : dlsym(library, name);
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
