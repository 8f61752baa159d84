hvcore_find_or_return(Catch2 "the tests")
hvcore_find_or_return(nlohmann_json "the tests")
include(Catch)

set(default_timeout 120)
set(expect_failure -P ${CMAKE_CURRENT_SOURCE_DIR}/support/expect_failure.cmake --)

# Two ranks of over 2 GiB each. Left out under a sanitizer, and where memory is short.
cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
set(huge_test_properties RUN_SERIAL TRUE)
if(HVCORE_SANITIZERS OR mebibytes LESS 7000)
  list(APPEND huge_test_properties DISABLED TRUE)
endif()

# Tests with the label "long" are left to .ci/run, and those with "longest" to scripts/test-longest.
# These targets build their programs.
add_custom_target(long_tests)
add_custom_target(longest_tests)
function(build_for label target)
  set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL TRUE)
  add_dependencies(${label}_tests ${target})
endfunction()

add_library(test_support INTERFACE)
target_include_directories(test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support INTERFACE hvcore::hvcore)
if(HVCORE_SANITIZERS)
  target_compile_definitions(test_support INTERFACE HVCORE_TEST_SANITIZED)
endif()

add_library(catch_main STATIC support/catch_main.cpp)
target_link_libraries(catch_main PUBLIC Catch2::Catch2 test_support)
target_compile_options(catch_main PRIVATE -O0)
target_compile_definitions(catch_main PUBLIC CATCH2_VERSION_MAJOR=${Catch2_VERSION_MAJOR})

# A program of Catch2 cases. As one translation unit it compiles the engine once.
function(add_catch_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE catch_main)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# add_timed_test(<name> COMMAND ... [PROPERTIES ...])
function(add_timed_test name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" "COMMAND;PROPERTIES")
  add_test(NAME ${name} COMMAND ${given_COMMAND})
  set_tests_properties(${name} PROPERTIES TIMEOUT ${default_timeout} ${given_PROPERTIES})
endfunction()

set(on_hosts ${PROJECT_SOURCE_DIR}/scripts/on-hosts)
set(on_hosts_properties RUN_SERIAL TRUE SKIP_RETURN_CODE 77)

if(TARGET hvcore::mpi)
  # Open MPI otherwise refuses root, and more ranks than cores.
  set(launch_mpi ${CMAKE_COMMAND} -E env
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_hwloc_base_binding_policy=none
    OMPI_MCA_btl=^tcp OMPI_MCA_oob_tcp_if_include=lo UCX_TLS=self,sm
    ASAN_OPTIONS=detect_leaks=0  # MPI libraries keep memory to the end.
    UCX_MEM_EVENTS=no  # Its hooks on mmap crash under AddressSanitizer's.
    ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG})
  add_subdirectory(mpi)
endif()
add_subdirectory(conformance)
add_subdirectory(unit)
add_subdirectory(ranks)
add_subdirectory(training)
if(TARGET hvcore::gloo)
  add_subdirectory(hosts)
endif()
if(TARGET fashion_mnist)
  add_subdirectory(examples)
endif()
if(HVCORE_USE_TORCH)
  add_subdirectory(libtorch)
endif()
if(TARGET simulation)
  set_target_properties(simulation PROPERTIES EXCLUDE_FROM_ALL FALSE)
  add_timed_test(negotiation.traffic_is_logarithmic COMMAND simulation 256)
endif()
if(NOT HVCORE_SANITIZERS MATCHES address)
  add_subdirectory(gpu)
endif()
if(NOT HVCORE_SANITIZERS)
  add_subdirectory(docs)
  add_subdirectory(compile_errors)
  add_subdirectory(package)
endif()
