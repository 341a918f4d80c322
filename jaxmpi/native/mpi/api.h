// The MPI that mpi4py loaded, reached without mpi.h.
//
// Code compiled against one MPI's header crashes under another. So functions
// are found with dlsym, and constants are asked of mpi4py, once, at import.

#ifndef JAXMPI_MPI_API_H_
#define JAXMPI_MPI_API_H_

#include <cstdint>
#include <type_traits>

// Marks what _runtime/library.py calls.
#define JAXMPI_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxmpi {

// A communicator, datatype, operation, request or message: an int in MPICH and
// a pointer in Open MPI. MPI may write either through a Handle*.
struct Handle {
  uintptr_t bits = 0;
};
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// Room for any MPI's status.
struct Status {
  alignas(8) int words[16] = {};

  int source() const;
  int tag() const;
  int64_t bytes() const;
};

// An MPI function. It passes each Handle at the width that this MPI has.
template <typename... Args>
class Function {
 public:
  int operator()(Args... args) const;
  void* address = nullptr;

 private:
  template <typename Bits, typename T>
  static auto Narrow(T value) {
    if constexpr (std::is_same_v<T, Handle>) {
      return static_cast<Bits>(value.bits);
    } else {
      return value;
    }
  }

  template <typename... Native>
  int Invoke(Native... args) const {
    return reinterpret_cast<int (*)(Native...)>(address)(args...);
  }
};

using Combiner = void (*)(void* in, void* inout, int* count, void* datatype);
using Copier = int (*)(uintptr_t comm, int key, void*, void*, void*, int* copy);
using Deleter = int (*)(uintptr_t comm, int key, void*, void*);

// X(name without MPI_, parameter types...)
#define JAXMPI_FUNCTIONS(X)                                                    \
  X(Abort, Handle, int)                                                        \
  X(Allgather, const void*, int, Handle, void*, int, Handle, Handle)           \
  X(Allgatherv, const void*, int, Handle, void*, const int*, const int*,       \
    Handle, Handle)                                                            \
  X(Allreduce, const void*, void*, int, Handle, Handle, Handle)                \
  X(Alltoall, const void*, int, Handle, void*, int, Handle, Handle)            \
  X(Alltoallv, const void*, const int*, const int*, Handle, void*, const int*, \
    const int*, Handle, Handle)                                                \
  X(Barrier, Handle)                                                           \
  X(Bcast, void*, int, Handle, int, Handle)                                    \
  X(Comm_create_keyval, Copier, Deleter, int*, void*)                          \
  X(Comm_set_attr, Handle, int, void*)                                         \
  X(Error_class, int, int*)                                                    \
  X(Error_string, int, char*, int*)                                            \
  X(Finalized, int*)                                                           \
  X(Gather, const void*, int, Handle, void*, int, Handle, int, Handle)         \
  X(Gatherv, const void*, int, Handle, void*, const int*, const int*, Handle,  \
    int, Handle)                                                               \
  X(Get_elements_x, const Status*, Handle, int64_t*)                           \
  X(Iallreduce, const void*, void*, int, Handle, Handle, Handle, Handle*)      \
  X(Ibcast, void*, int, Handle, int, Handle, Handle*)                          \
  X(Ialltoall, const void*, int, Handle, void*, int, Handle, Handle, Handle*)  \
  X(Ibarrier, Handle, Handle*)                                                 \
  X(Improbe, int, int, Handle, int*, Handle*, Status*)                         \
  X(Imrecv, void*, int, Handle, Handle*, Handle*)                              \
  X(Iprobe, int, int, Handle, int*, Status*)                                   \
  X(Irecv, void*, int, Handle, int, int, Handle, Handle*)                      \
  X(Isend, const void*, int, Handle, int, int, Handle, Handle*)                \
  X(Mrecv, void*, int, Handle, Handle*, Status*)                               \
  X(Op_create, Combiner, int, Handle*)                                         \
  X(Recv, void*, int, Handle, int, int, Handle, Status*)                       \
  X(Reduce, const void*, void*, int, Handle, Handle, int, Handle)              \
  X(Reduce_scatter, const void*, void*, const int*, Handle, Handle, Handle)    \
  X(Reduce_scatter_block, const void*, void*, int, Handle, Handle, Handle)     \
  X(Request_free, Handle*)                                                     \
  X(Scan, const void*, void*, int, Handle, Handle, Handle)                     \
  X(Scatter, const void*, int, Handle, void*, int, Handle, int, Handle)        \
  X(Scatterv, const void*, const int*, const int*, Handle, void*, int, Handle, \
    int, Handle)                                                               \
  X(Send, const void*, int, Handle, int, int, Handle)                          \
  X(Status_set_elements_x, Status*, Handle, int64_t)                           \
  X(Test, Handle*, int*, Status*)                                              \
  X(Type_commit, Handle*)                                                      \
  X(Type_create_hindexed, int, const int*, const intptr_t*, Handle, Handle*)   \
  X(Type_free, Handle*)

// Names in mpi4py.MPI, and in lower case those that _runtime/library.py works
// out.
// clang-format off
#define JAXMPI_HANDLES(X)                                                     \
  X(COMM_WORLD) X(COMM_SELF) X(shadow) X(labels) X(neighbours) X(IN_PLACE)    \
  X(SUM) X(PROD) X(MAX) X(MIN) X(BAND) X(BOR) X(BXOR)                         \
  X(BYTE) X(INT8_T) X(INT16_T) X(INT32_T) X(INT64_T)                          \
  X(UINT8_T) X(UINT16_T) X(UINT32_T) X(UINT64_T)                              \
  X(FLOAT) X(DOUBLE) X(C_FLOAT_COMPLEX) X(C_DOUBLE_COMPLEX)
#define JAXMPI_INTEGERS(X)                                                    \
  X(ANY_SOURCE) X(ANY_TAG) X(PROC_NULL) X(UNDEFINED) X(ERR_TRUNCATE)          \
  X(world_rank) X(world_size) X(max_tag) X(handle_bytes)                      \
  X(overruns) X(loses_wildcards) X(polls_faster)                              \
  X(status_bytes) X(status_source_word) X(status_tag_word)
// clang-format on

struct Mpi {
#define X(name, ...) Function<__VA_ARGS__> name;
  JAXMPI_FUNCTIONS(X)
#undef X
#define X(name) Handle name;
  JAXMPI_HANDLES(X)
#undef X
#define X(name) int name = 0;
  JAXMPI_INTEGERS(X)
#undef X
};

extern Mpi mpi;

template <typename... Args>
int Function<Args...>::operator()(Args... args) const {
  return mpi.handle_bytes == sizeof(uint32_t)
             ? Invoke(Narrow<uint32_t>(args)...)
             : Invoke(Narrow<uintptr_t>(args)...);
}

}  // namespace jaxmpi

#endif  // JAXMPI_MPI_API_H_
