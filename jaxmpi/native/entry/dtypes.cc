#include "entry/dtypes.h"

// X(NumPy's name, XLA's, MPI's)
#define JAXMPI_DTYPES(X)             \
  X(bool, PRED, UINT8_T)             \
  X(int8, S8, INT8_T)                \
  X(int16, S16, INT16_T)             \
  X(int32, S32, INT32_T)             \
  X(int64, S64, INT64_T)             \
  X(uint32, U32, UINT32_T)           \
  X(uint64, U64, UINT64_T)           \
  X(float32, F32, FLOAT)             \
  X(float64, F64, DOUBLE)            \
  X(complex64, C64, C_FLOAT_COMPLEX) \
  X(complex128, C128, C_DOUBLE_COMPLEX)

namespace jaxmpi {

Handle MpiType(XLA_FFI_DataType dtype, int64_t width) {
  switch (dtype) {
#define X(numpy, xla, handle) \
  case XLA_FFI_DataType_##xla: return mpi.handle;
    JAXMPI_DTYPES(X)
#undef X
    default: return width == 2 ? mpi.UINT16_T : mpi.UINT8_T;
  }
}

XLA_FFI_DataType XlaType(std::string_view numpy_name, int64_t width) {
#define X(numpy, xla, handle) \
  if (numpy_name == #numpy) return XLA_FFI_DataType_##xla;
  JAXMPI_DTYPES(X)
#undef X
  return width == 2 ? XLA_FFI_DataType_U16 : XLA_FFI_DataType_U8;
}

}  // namespace jaxmpi
