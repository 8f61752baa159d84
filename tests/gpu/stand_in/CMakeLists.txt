add_library(stand_in STATIC device.cpp events.cpp kernels.cpp memory.cpp nccl.cpp streams.cpp)
target_include_directories(stand_in SYSTEM PUBLIC include)
target_link_libraries(stand_in PUBLIC hvcore::hvcore)
set_target_properties(stand_in PROPERTIES UNITY_BUILD ON)

# What nvcc would define, and the liberties that it takes.
target_compile_definitions(stand_in INTERFACE __CUDACC__ __CUDA_ARCH_LIST__=0 WITH_STAND_IN)
target_compile_options(stand_in INTERFACE -fno-strict-aliasing -ffp-contract=off
  -Wno-unknown-pragmas $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
