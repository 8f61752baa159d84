# Adds a second build of hvcore._nccl to the package, which runs on the stand-in for CUDA and NCCL.
# scripts/install-python has python/CMakeLists.txt include this file.

function(add_stand_in_module root)
  set(stand_in ${root}/tests/gpu/stand_in)
  file(GLOB sources ${stand_in}/*.cpp)
  add_library(stand_in SHARED ${sources})
  target_include_directories(stand_in SYSTEM PUBLIC ${stand_in}/include)
  target_link_libraries(stand_in PUBLIC hvcore::hvcore)
  target_compile_definitions(stand_in INTERFACE __CUDACC__ __CUDA_ARCH_LIST__=0)
  target_compile_options(stand_in PUBLIC -O0 -fno-strict-aliasing)
  set_target_properties(stand_in PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    CXX_VISIBILITY_PRESET default)

  file(CONFIGURE OUTPUT stand_in_module.cpp CONTENT "#include \"${root}/python/src/plugins/nccl.cu\"\n")
  add_plugin(_nccl_on_stand_in ${CMAKE_CURRENT_BINARY_DIR}/stand_in_module.cpp stand_in)
  set_target_properties(_nccl_on_stand_in PROPERTIES OUTPUT_NAME _nccl
    LIBRARY_OUTPUT_DIRECTORY stand_in)
  install(TARGETS stand_in _nccl_on_stand_in LIBRARY DESTINATION hvcore/stand_in)
endfunction()

cmake_language(DEFER CALL add_stand_in_module ${PROJECT_SOURCE_DIR}/..)
