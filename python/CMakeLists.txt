# Builds the native part of the Python package, which uses hvcore as any other project would.
cmake_minimum_required(VERSION 3.22)
project(hvcore_python LANGUAGES CXX)

option(HVCORE_SELF_CONTAINED "Build the wheel of scripts/build-wheel" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)  # A module exports nothing of the core that it contains.
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_subdirectory(.. hvcore)

# Sets has_<component> if the component is used. HVCORE_WITH_<COMPONENT> is ON, OFF or AUTO.
function(look_for component)
  string(TOUPPER HVCORE_WITH_${component} option)
  string(TOUPPER "${${option}}" wish)
  string(STRIP "${wish}" wish)
  if(wish MATCHES "^(OFF|NO|FALSE|0)$")
    return()
  elseif(NOT wish MATCHES "^(ON|YES|TRUE|1|AUTO|)$")
    message(FATAL_ERROR "${option} is '${${option}}'; expected ON, OFF or AUTO.")
  endif()
  hvcore_provide_component(${component} problem)
  if(NOT problem)
    set(has_${component} TRUE PARENT_SCOPE)
  elseif(wish MATCHES "^(AUTO|)$")
    message(STATUS "Left out: ${problem}")
  else()
    message(FATAL_ERROR "${option} is ${wish}, but ${problem}")
  endif()
endfunction()

# Adds an extension module that holds the code for <library>. See src/plugins/plugin.hpp.
function(add_plugin target source library)
  Python_add_library(${target} MODULE WITH_SOABI ${source})
  target_link_libraries(${target} PRIVATE hvcore::compiled ${library})
  target_link_options(${target} PRIVATE LINKER:--gc-sections $<$<CONFIG:Release>:LINKER:-s>)
endfunction()

foreach(component mpi gloo ucx nccl)
  look_for(${component})
endforeach()

# The plugins are installed with the paths of their libraries, unless they are for other machines.
set(CMAKE_INSTALL_RPATH $ORIGIN)
if(HVCORE_SELF_CONTAINED)
  include(wheel/self_contained.cmake)
  add_private_gloo()
  install_licenses()
else()
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH TRUE)
endif()

# The core is compiled once, and without any component. Each module keeps the sections that it uses.
hvcore_add_compiled_unit(network_backend hvcore::hvcore)
target_compile_options(hvcore_compiled PRIVATE -ffunction-sections -fdata-sections)

# This is the slowest file to compile, so it is the first.
if(has_nccl)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # nvcc spends most of its time on each virtual architecture. The kernels use nothing that is
    # newer than compute_80, so sm_90 is made from that.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    set(architectures --generate-code=arch=compute_75,code=sm_75
      --generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80] --threads=2)
  endif()
  enable_language(CUDA)
  string(REPLACE -O3 -O2 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
  add_plugin(_nccl src/plugins/nccl.cu hvcore::nccl)
  target_compile_options(_nccl PRIVATE ${architectures})
  install(TARGETS _nccl LIBRARY DESTINATION hvcore)
endif()

# This file must know which components there are, but hvcore._core must not link them.
add_library(selection OBJECT src/backend/selection.cpp)
target_link_libraries(selection PRIVATE hvcore::compiled)
target_compile_definitions(selection PRIVATE
  $<$<BOOL:${HVCORE_SELF_CONTAINED}>:HVCORE_SELF_CONTAINED>)
set_target_properties(selection PROPERTIES POSITION_INDEPENDENT_CODE ON)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN hvcore src/core.cpp
  src/backend/package_backend.cpp src/backend/plugin_loader.cpp $<TARGET_OBJECTS:selection>)
target_link_libraries(_core PRIVATE hvcore::compiled)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _core LIBRARY DESTINATION hvcore)

foreach(component mpi gloo ucx)
  if(has_${component})
    set(library hvcore::${component})
    target_link_libraries(selection PRIVATE ${library})
    if(TARGET private_${component})
      set(library private_${component})
    endif()
    add_plugin(_${component} src/plugins/${component}.cpp ${library})
    install(TARGETS _${component} LIBRARY DESTINATION hvcore)
  endif()
endforeach()
