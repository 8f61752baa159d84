# Tests of the ways in which users get hvcore: find_package, FetchContent, a copy of include/ and
# pkg-config. Most compile the core anew, and so have the label "long".

foreach(component mpi gloo ucx)
  if(TARGET hvcore::${component})
    list(APPEND components ${component})
  endif()
endforeach()

# add_package_test(<check> [<property> <value>...])
function(add_package_test check)
  add_timed_test(package.${check}
    COMMAND ${CMAKE_COMMAND} -E env MPICXX=${MPI_CXX_COMPILER} VERSION=${PROJECT_VERSION}
            ${CMAKE_CURRENT_SOURCE_DIR}/check-package ${check} ${CMAKE_COMMAND}
            ${CMAKE_CXX_COMPILER} ${components}
    PROPERTIES TIMEOUT 300 ${ARGN})
endfunction()

foreach(check mixed_modes all_headers_are_consumed)
  add_package_test(${check})
endforeach()
foreach(check vendored_header_only vendored_compiled installed_header_only installed_compiled
              fetched_header_only fetched_compiled components found_without_cxx pkg_config
              framework_fork mixed_library_modes)
  add_package_test(${check} LABELS long)
endforeach()
if(HVCORE_USE_CUDA)
  add_package_test(with_cuda)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_BUILD_TYPE)
  foreach(mode header_only compiled)
    add_library(callers_${mode} OBJECT callers.cpp)
    build_for(long callers_${mode})
    target_link_libraries(callers_${mode} PRIVATE every_backend)
    target_compile_options(callers_${mode} PRIVATE -S)
    add_timed_test(package.callers_are_not_cold.${mode}
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-callers $<TARGET_OBJECTS:callers_${mode}>
      PROPERTIES LABELS long)
  endforeach()
  target_compile_definitions(callers_compiled PRIVATE HVCORE_SEPARATE_COMPILATION)
endif()
