cmake_minimum_required(VERSION 3.22)

file(STRINGS include/hvcore/version.hpp hvcore_version_lines REGEX "int version_")
string(REGEX MATCHALL "[0-9]+" hvcore_version_parts "${hvcore_version_lines}")
list(JOIN hvcore_version_parts "." hvcore_version)

project(hvcore
  VERSION ${hvcore_version}
  DESCRIPTION "Header-only collective communication with negotiation and fusion"
  LANGUAGES CXX)

# A project that includes this one gets the targets and nothing else.
option(HVCORE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(HVCORE_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(HVCORE_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(HVCORE_INSTALL "Generate the install rules" ${PROJECT_IS_TOP_LEVEL})
set(HVCORE_COMPONENTS "" CACHE STRING "Components that must be available, such as mpi")

include(GNUInstallDirs)
include(cmake/hvcoreCompiled.cmake)
include(cmake/hvcoreComponents.cmake)

find_package(Threads REQUIRED)

add_library(hvcore INTERFACE)
add_library(hvcore::hvcore ALIAS hvcore)
target_compile_features(hvcore INTERFACE cxx_std_20)
target_link_libraries(hvcore INTERFACE Threads::Threads)
if(NOT PROJECT_IS_TOP_LEVEL)
  # The consumer's warnings are not meant for hvcore's headers. An installed package does the same.
  set(hvcore_system SYSTEM)
endif()
target_include_directories(hvcore ${hvcore_system} INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(hvcore INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# FetchContent_Declare(... FIND_PACKAGE_ARGS COMPONENTS mpi) does not pass components on, so
# HVCORE_COMPONENTS is how a source build asks for them.
foreach(component IN LISTS HVCORE_COMPONENTS)
  hvcore_provide_component(${component} problem)
  if(problem)
    message(FATAL_ERROR "${problem}")
  endif()
endforeach()

if(HVCORE_INSTALL)
  include(cmake/install.cmake)
endif()

if(HVCORE_BUILD_TESTS OR HVCORE_BUILD_EXAMPLES OR HVCORE_BUILD_BENCHMARKS)
  include(cmake/development.cmake)
endif()

# This call follows the development settings, so that the library gets their flags and components.
hvcore_provide_compiled()

if(HVCORE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(HVCORE_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(HVCORE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
