# The extension modules: hvcore._core, and a plugin for each component that was found.

# Adds an extension module that holds the code for <library>. See plugins/plugin.hpp.
function(add_plugin target source library)
  Python_add_library(${target} MODULE WITH_SOABI ${source})
  target_link_libraries(${target} PRIVATE hvcore::compiled ${library})
  target_link_options(${target} PRIVATE LINKER:--gc-sections $<$<CONFIG:Release>:LINKER:-s>)
endfunction()

# This is the slowest file to compile, so it is the first.
if(has_nccl)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # nvcc compiles the whole file again for each virtual architecture, so there is only one. The
    # kernels are bound by memory, and a newer one would only round to bfloat16 in hardware.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    set(architectures --generate-code=arch=compute_75,code=[sm_75,sm_80,sm_90,compute_75])
  endif()
  enable_language(CUDA)
  string(REPLACE -O3 -O2 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
  add_plugin(_nccl plugins/nccl.cu hvcore::nccl)
  target_compile_options(_nccl PRIVATE ${architectures})
  install(TARGETS _nccl LIBRARY DESTINATION hvcore)
endif()

# This file must know which components there are, but hvcore._core must not link them.
add_library(selection OBJECT backend/selection.cpp)
target_link_libraries(selection PRIVATE hvcore::compiled)
target_compile_definitions(selection PRIVATE
  $<$<BOOL:${HVCORE_SELF_CONTAINED}>:HVCORE_SELF_CONTAINED>)
set_target_properties(selection PROPERTIES POSITION_INDEPENDENT_CODE ON)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN hvcore core.cpp
  backend/package_backend.cpp backend/plugin_loader.cpp $<TARGET_OBJECTS:selection>)
target_link_libraries(_core PRIVATE hvcore::compiled)
set_target_properties(_core nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _core LIBRARY DESTINATION hvcore)

foreach(component mpi gloo ucx)
  if(has_${component})
    set(library hvcore::${component})
    target_link_libraries(selection PRIVATE ${library})
    if(TARGET private_${component})
      set(library private_${component})
    endif()
    add_plugin(_${component} plugins/${component}.cpp ${library})
    install(TARGETS _${component} LIBRARY DESTINATION hvcore)
  endif()
endforeach()
