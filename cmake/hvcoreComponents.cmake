# The optional components. The installed package and a source build both use this file, so they
# offer the same targets, and an installed package does not depend on what its builder had.
#
# Each hvcore_locate_<component> sets `libraries`, `includes` and `definitions`. If the component
# is missing, it sets `advice` for the user instead.

macro(hvcore_locate_mpi)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3.1 QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    set(libraries hvcore::hvcore MPI::MPI_CXX)
    set(definitions HVCORE_WITH_MPI)
  else()
    string(CONCAT advice
      "needs MPI 3.1 or later, and none was found. Install one (Debian and Ubuntu: "
      "libopenmpi-dev), or set MPI_HOME to its prefix or MPI_CXX_COMPILER to its mpicxx.")
  endif()
endmacro()

macro(hvcore_locate_gloo)
  find_package(Gloo QUIET CONFIG)
  if(Gloo_FOUND)
    set(libraries hvcore::hvcore gloo)
    set(definitions HVCORE_WITH_GLOO)
    # LibTorch exports another version of Gloo, and the first library on the link line wins. Link
    # options come before all libraries, in whatever order the consumer names those.
    get_target_property(type gloo TYPE)
    if(type STREQUAL SHARED_LIBRARY)
      get_target_property(file gloo LOCATION)
      set(options "$<HOST_LINK:LINKER:SHELL:--push-state --no-as-needed '${file}' --pop-state>")
    endif()
  else()
    string(CONCAT advice
      "needs Gloo, and none was found. Install it (Debian and Ubuntu: libgloo-dev), or set "
      "Gloo_ROOT to its prefix.")
  endif()
endmacro()

# UCX's own CMake package is missing from some distributions.
macro(hvcore_locate_ucx)
  set(prefixes ${UCX_ROOT} $ENV{UCX_ROOT})
  find_path(UCX_INCLUDE_DIR ucp/api/ucp.h HINTS ${prefixes} PATH_SUFFIXES include)
  find_library(UCX_UCP_LIBRARY ucp HINTS ${prefixes} PATH_SUFFIXES lib lib64)
  find_library(UCX_UCS_LIBRARY ucs HINTS ${prefixes} PATH_SUFFIXES lib lib64)
  mark_as_advanced(UCX_INCLUDE_DIR UCX_UCP_LIBRARY UCX_UCS_LIBRARY)
  if(UCX_INCLUDE_DIR AND UCX_UCP_LIBRARY AND UCX_UCS_LIBRARY)
    set(libraries hvcore::hvcore ${UCX_UCP_LIBRARY} ${UCX_UCS_LIBRARY})
    set(includes ${UCX_INCLUDE_DIR})
    set(definitions HVCORE_WITH_UCX)
  else()
    string(CONCAT advice
      "needs UCX, and none was found. Install it (Debian and Ubuntu: libucx-dev), or set UCX_ROOT "
      "to its prefix.")
  endif()
endmacro()

# Intel's setvars.sh sets CCL_ROOT.
macro(hvcore_locate_oneccl)
  set(prefixes ${CCL_ROOT} $ENV{CCL_ROOT})
  find_path(CCL_INCLUDE_DIR oneapi/ccl.hpp HINTS ${prefixes} PATH_SUFFIXES include)
  find_library(CCL_LIBRARY ccl HINTS ${prefixes} PATH_SUFFIXES lib)
  mark_as_advanced(CCL_INCLUDE_DIR CCL_LIBRARY)
  if(CCL_INCLUDE_DIR AND CCL_LIBRARY)
    set(libraries hvcore::hvcore ${CCL_LIBRARY})
    set(includes ${CCL_INCLUDE_DIR})
    set(definitions HVCORE_WITH_ONECCL)
  else()
    string(CONCAT advice
      "needs oneCCL for CPUs, and none was found. Set CCL_ROOT to its prefix.")
  endif()
endmacro()

macro(hvcore_locate_cuda)
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND)
    set(libraries hvcore::hvcore CUDA::toolkit ${CMAKE_DL_LIBS})  # NVTX calls dlopen.
  else()
    string(CONCAT advice
      "needs the CUDA toolkit 12 or later, and none was found. Set CUDAToolkit_ROOT to its prefix "
      "or CMAKE_CUDA_COMPILER to its nvcc.")
  endif()
  # Before 3.25.2, CMake does not know nvcc's flag for C++20. A cache entry reaches every directory.
  if(CUDAToolkit_FOUND AND CMAKE_VERSION VERSION_LESS 3.25.2)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  endif()
endmacro()

macro(hvcore_locate_nccl)
  hvcore_provide_component(cuda advice)
  set(prefixes ${NCCL_ROOT} $ENV{NCCL_ROOT} ${CUDAToolkit_BIN_DIR}/..)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${prefixes} PATH_SUFFIXES include)
  # NCCL's Python package has only the versioned name.
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${prefixes}
    PATH_SUFFIXES lib lib64)
  mark_as_advanced(NCCL_INCLUDE_DIR NCCL_LIBRARY)
  if(advice)
    string(PREPEND advice "builds on another: ")
  elseif(EXISTS "${NCCL_INCLUDE_DIR}/nccl.h" AND NCCL_LIBRARY)
    set(libraries hvcore::cuda ${NCCL_LIBRARY})
    set(includes ${NCCL_INCLUDE_DIR})
  else()
    string(CONCAT advice
      "needs NCCL, and none was found. Set NCCL_ROOT to its prefix, or NCCL_INCLUDE_DIR and "
      "NCCL_LIBRARY.")
  endif()
endmacro()

# Defines hvcore::<component>. Sets <problem> to nothing, or to what the user must do.
function(hvcore_provide_component component problem)
  set(${problem} "" PARENT_SCOPE)
  if(TARGET hvcore::${component})
    return()
  endif()
  if(NOT COMMAND hvcore_locate_${component})
    set(${problem}
      "hvcore has no component '${component}'. The components are: mpi, gloo, cuda, nccl, ucx, oneccl."
      PARENT_SCOPE)
    return()
  endif()

  set(advice "")
  set(includes "")
  set(definitions "")
  set(options "")
  cmake_language(CALL hvcore_locate_${component})
  if(advice)
    set(${problem} "hvcore's component '${component}' ${advice}" PARENT_SCOPE)
    return()
  endif()

  # A source build's targets must be visible in every directory; a package's belong to the
  # directory that found it, as hvcore::hvcore then does.
  get_target_property(is_imported hvcore::hvcore IMPORTED)
  if(is_imported)
    set(target hvcore::${component})
    add_library(${target} INTERFACE IMPORTED)
  else()
    set(target hvcore_${component})
    add_library(${target} INTERFACE)
    add_library(hvcore::${component} ALIAS ${target})
  endif()
  target_link_libraries(${target} INTERFACE ${libraries})
  target_include_directories(${target} SYSTEM INTERFACE ${includes})
  target_compile_definitions(${target} INTERFACE ${definitions})
  target_link_options(${target} INTERFACE ${options})
endfunction()
