# Builds the native part of the Python package, which uses hvcore as any other project would.
cmake_minimum_required(VERSION 3.22)
project(hvcore_python LANGUAGES CXX)

option(HVCORE_SELF_CONTAINED "Build the wheel of scripts/build-wheel" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)  # A module exports nothing of the core that it contains.
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# By default Ninja runs more compilers than there are cores. The two longest, which start first,
# would then still be running when all others have ended.
include(ProcessorCount)
ProcessorCount(cores)
if(cores GREATER 0)
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS cores=${cores})
  set(CMAKE_JOB_POOL_COMPILE cores)
endif()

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
# As one file, it parses the headers only once.
hvcore_add_compiled_unit(network_backend hvcore::hvcore)
target_compile_options(hvcore_compiled PRIVATE -ffunction-sections -fdata-sections)
set_target_properties(hvcore_compiled PROPERTIES UNITY_BUILD ON)

add_subdirectory(src)
