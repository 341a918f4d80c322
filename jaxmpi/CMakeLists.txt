cmake_minimum_required(VERSION 3.18)
project(jaxmpi LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "jaxmpi needs a C++17 compiler, and found none that "
                      "works. Install g++ or clang++, or name one in CXX.")
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(*jaxlib.__path__)"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)

# No MPI header or library: native/mpi_api.h says why.
file(GLOB SOURCES CONFIGURE_DEPENDS native/*.cc)
add_library(jaxmpi MODULE ${SOURCES})
set_target_properties(jaxmpi PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_features(jaxmpi PRIVATE cxx_std_17)
target_compile_options(jaxmpi PRIVATE -Wall -Wextra)
target_include_directories(jaxmpi SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(jaxmpi PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
install(TARGETS jaxmpi LIBRARY DESTINATION jaxmpi)
