# The library is shared, so that it can serve programs of either mode of compilation.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(stand_in SHARED ${sources})
target_include_directories(stand_in SYSTEM PUBLIC include)
target_link_libraries(stand_in PUBLIC hvcore::hvcore)
set_target_properties(stand_in PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_optimization(stand_in 1)

# These definitions and options imitate nvcc's.
target_compile_definitions(stand_in INTERFACE __CUDACC__ __CUDA_ARCH_LIST__=0 WITH_STAND_IN)
target_compile_options(stand_in INTERFACE -fno-strict-aliasing -ffp-contract=off
  -Wno-unknown-pragmas $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
