# hvcore's headers get their user's flags, so these tests compile the kernels with the boldest ones.
# The serial model of the conformance suite is compiled normally, since it must be exact.

set(flags -Ofast -march=native $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated>)

# The linker prefers these kernels to those in the core's library.
file(CONFIGURE OUTPUT kernels.cpp CONTENT "#include <hvcore/detail/impl/kernels.hpp>\n")
add_library(fast_kernels OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp)
target_link_libraries(fast_kernels PRIVATE core)
target_compile_options(fast_kernels PRIVATE ${flags})
set_target_properties(fast_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(conformance_fast_math)
target_link_libraries(conformance_fast_math PRIVATE conformance_on_shm fast_kernels test_support)
build_for(long conformance_fast_math)
add_timed_test(conformance.fast_math.3 COMMAND conformance_fast_math 3 processes BUSY_CORES 3
  PROPERTIES LABELS long)

# This one is header-only, so that the flags reach all of hvcore.
add_executable(fast_math main.cpp)
target_include_directories(fast_math PRIVATE ..)
target_link_libraries(fast_math PRIVATE hvcore::hvcore)
target_compile_options(fast_math PRIVATE ${flags} -fno-strict-aliasing)
target_link_options(fast_math PRIVATE -Ofast)
build_for(long fast_math)
add_timed_test(fast_math.header_only COMMAND fast_math PROPERTIES LABELS long)
