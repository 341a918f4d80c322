// The dtypes, as NumPy, XLA and MPI name them.

#ifndef JAXMPI_ENTRY_DTYPES_H_
#define JAXMPI_ENTRY_DTYPES_H_

#include <cstdint>
#include <string_view>

#include "mpi/api.h"
#include "xla/ffi/api/c_api.h"

namespace jaxmpi {

// Types that MPI lacks travel as unsigned integers of their width. Python
// widens them before any arithmetic.
Handle MpiType(XLA_FFI_DataType dtype, int64_t width);
XLA_FFI_DataType XlaType(std::string_view numpy_name, int64_t width);

}  // namespace jaxmpi

#endif  // JAXMPI_ENTRY_DTYPES_H_
