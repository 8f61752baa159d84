add_catch_program(host_tests choice.cpp commits.cpp elastic.cpp meeting.cpp shrink.cpp)
target_link_libraries(host_tests PRIVATE hvcore::gloo)
target_compile_options(host_tests PRIVATE -O1)
catch_discover_tests(host_tests TEST_PREFIX hosts.
  PROPERTIES TIMEOUT ${default_timeout} RUN_SERIAL TRUE)

add_executable(fault_test faults/main.cpp)
target_link_libraries(fault_test PRIVATE test_support hvcore::gloo)
target_compile_options(fault_test PRIVATE -O1)
build_for(long fault_test)
add_timed_test(hosts.faults COMMAND ${on_hosts} $<TARGET_FILE:fault_test> 1 10
  PROPERTIES ${on_hosts_properties} LABELS long TIMEOUT 300)
