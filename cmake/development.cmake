# Settings for hvcore's own programs. None of them reaches a consumer.

option(HVCORE_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)
option(HVCORE_USE_MPI "Build the programs that need MPI, if it is found" ON)
set(HVCORE_SANITIZERS "" CACHE STRING "Passed to -fsanitize=")

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion)
if(HVCORE_WARNINGS_AS_ERRORS)
  add_compile_options(-Werror)
endif()
if(HVCORE_SANITIZERS)
  add_compile_options(-fsanitize=${HVCORE_SANITIZERS} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1 -O1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${HVCORE_SANITIZERS})
elseif(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O2)  # What the documented figures use.
endif()

if(HVCORE_USE_MPI)
  hvcore_provide_component(mpi problem)
  if(problem)
    message(STATUS "Leaving out the programs that need MPI. ${problem}")
  endif()
endif()

# Installing needs only CMake, so a missing library leaves programs out instead of failing.
option(HVCORE_REQUIRE_DEPENDENCIES "Fail if a test's or example's library is missing" OFF)
macro(hvcore_find_or_return package purpose)
  find_package(${package} QUIET ${ARGN})
  if(NOT ${package}_FOUND)
    if(HVCORE_REQUIRE_DEPENDENCIES)
      message(FATAL_ERROR "${package} is needed for ${purpose}; set CMAKE_PREFIX_PATH to find it.")
    endif()
    message(STATUS "Leaving out ${purpose}: ${package} was not found.")
    return()
  endif()
endmacro()
