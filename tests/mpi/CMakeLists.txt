add_executable(mpi_scenarios scenarios.cpp)
target_link_libraries(mpi_scenarios PRIVATE test_support hvcore::mpi)
set_optimization(mpi_scenarios 0)

set(program $<TARGET_FILE:mpi_scenarios>)

foreach(scenario
    hvcore_owns_mpi application_owns_mpi application_finalizes_first borrowed_communicator
    thread_single thread_funneled thread_serialized thread_multiple stalls
    shutdown_while_training)
  add_timed_test(mpi.${scenario} COMMAND ${launch_mpi} 3 ${program} ${scenario}
    SLEEPS PROPERTIES LABELS mpi)
endforeach()

add_timed_test(mpi.foreign_launcher COMMAND ${launch_mpi} 1 ${program} foreign_launcher
  PROPERTIES LABELS mpi)
add_huge_test(mpi.huge ${launch_mpi} 2 ${program} huge)

# The job must fail, and its output must match the regular expression <message>.
function(add_failing_job scenario message)
  add_timed_test(mpi.${scenario}
    COMMAND ${CMAKE_COMMAND} -D "MESSAGE=${message}" ${expect_failure}
            ${launch_mpi} 3 ${program} ${scenario}
    SLEEPS PROPERTIES LABELS mpi)
endfunction()

add_failing_job(rank_dies "ignal 9|SIGKILL")
add_failing_job(rank_throws "rank 1 gave up|rank 1 left")
add_failing_job(elastic_rank_throws "rank 1 gave up|rank 1 left")
add_failing_job(rank_stops "timeout: .* in the middle of a collective.*the job ends here")
