foreach(component mpi gloo)
  if(TARGET hvcore::${component})
    list(APPEND components ${component})
  else()
    list(APPEND missing ${component})
  endif()
endforeach()

set(checks installed fetched vendored all_headers_are_consumed)
if(HVCORE_USE_CUDA)
  list(APPEND checks with_cuda)
endif()

foreach(check IN LISTS checks)
  add_timed_test(package.${check}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-package ${check} ${CMAKE_COMMAND}
            ${CMAKE_CXX_COMPILER} ${components}
    PROPERTIES TIMEOUT 300)
endforeach()

add_timed_test(package.framework_fork
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-package framework_fork ${CMAKE_COMMAND}
          ${CMAKE_CXX_COMPILER}
  PROPERTIES LABELS long)

# Every header compiles alone. LibTorch's take too long for more than their tests.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
  ${PROJECT_SOURCE_DIR}/include/*.hpp)
foreach(component IN LISTS missing ITEMS torch)
  list(FILTER headers EXCLUDE REGEX ${component})
endforeach()
add_library(headers_alone OBJECT)
build_for(long headers_alone)
set_target_properties(headers_alone PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(headers_alone PRIVATE -O0)
target_link_libraries(headers_alone PRIVATE every_backend interop_libraries
  $<TARGET_NAME_IF_EXISTS:stand_in>)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT ${header}.cpp CONTENT "#include <${header}>\n")
  target_sources(headers_alone PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${header}.cpp)
endforeach()
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/hvcore/interop/eigen.hpp.cpp
  PROPERTIES COMPILE_OPTIONS -U__CUDACC__)  # Eigen would take the stand-in for nvcc.

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_BUILD_TYPE)
  add_library(callers OBJECT callers.cpp)
  build_for(long callers)
  target_link_libraries(callers PRIVATE every_backend)
  target_compile_options(callers PRIVATE -S)
  add_timed_test(package.callers_are_not_cold
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-callers $<TARGET_OBJECTS:callers>
    PROPERTIES LABELS long)
endif()
