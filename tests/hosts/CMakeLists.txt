# These programs do not link hvcore::mpi, and one case checks that any_backend then refuses MPI.
add_catch_program(host_tests)
target_link_libraries(host_tests PRIVATE hvcore::gloo)
add_catch_tests(host_tests hosts 2)

if(NOT TARGET hvcore::ucx)
  return()
endif()

add_executable(ucx_connection_test faults/ucx_connection.cpp)
target_link_libraries(ucx_connection_test PRIVATE test_support hvcore::ucx)
set_optimization(ucx_connection_test 0)
build_for(long ucx_connection_test)
add_timed_test(hosts.ucx_peer_lost_while_connecting COMMAND ucx_connection_test
  PROPERTIES LABELS long)

add_executable(fault_test faults/main.cpp)
target_link_libraries(fault_test PRIVATE test_support hvcore::gloo hvcore::ucx)
set_optimization(fault_test 1)
build_for(long fault_test)
add_timed_test(hosts.faults COMMAND ${on_hosts} $<TARGET_FILE:fault_test> 1 15 SLEEPS
  PROPERTIES ${may_skip} LABELS long TIMEOUT 300)
add_timed_test(hosts.faults_in_growth
  COMMAND ${on_hosts} $<TARGET_FILE:fault_test> growth 1 10 SLEEPS
  PROPERTIES ${may_skip} LABELS long TIMEOUT 300)
add_timed_test(hosts.newcomer_dies_at_each_message
  COMMAND ${on_hosts} $<TARGET_FILE:fault_test> shm+gloo kill 2 growth SLEEPS
  PROPERTIES ${may_skip} LABELS long TIMEOUT 300)
add_timed_test(hosts.newcomer_stops_at_each_message
  COMMAND ${on_hosts} $<TARGET_FILE:fault_test> ucx stop 2 growth SLEEPS
  PROPERTIES ${may_skip} LABELS long TIMEOUT 600)

# These runs mostly wait for timeouts, so all nine run side by side as one test.
add_timed_test(hosts.faults_at_each_message
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/faults/aim-at-all $<TARGET_FILE:fault_test> gloo
  PROPERTIES ${may_skip} LABELS long TIMEOUT 600)
