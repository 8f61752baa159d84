# A user's project. It fetches hvcore from GIT_URL if that is set, and otherwise finds it.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(GIT_URL)
  include(FetchContent)
  set(HVCORE_COMPONENTS ${COMPONENTS})
  FetchContent_Declare(hvcore GIT_REPOSITORY ${GIT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(hvcore)
else()
  find_package(hvcore 0.1 REQUIRED COMPONENTS ${COMPONENTS})
  find_package(hvcore REQUIRED)  # As when two dependencies both ask for it.
endif()

if(TARGET hello OR TARGET unit_tests OR TARGET footprint)
  message(FATAL_ERROR "hvcore's own programs have reached its consumer")
endif()
if(NOT COMPONENTS AND (TARGET MPI::MPI_CXX OR DEFINED MPI_CXX_FOUND))
  message(FATAL_ERROR "hvcore looked for MPI without being asked")
endif()

add_executable(consumer main.cpp second.cpp)
target_link_libraries(consumer PRIVATE hvcore::hvcore)
if(mpi IN_LIST COMPONENTS)
  target_link_libraries(consumer PRIVATE hvcore::mpi)
  target_compile_definitions(consumer PRIVATE WITH_MPI)
endif()
