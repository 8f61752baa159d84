add_executable(mpi_scenarios scenarios.cpp)
target_link_libraries(mpi_scenarios PRIVATE test_support hvcore::mpi)

set(program $<TARGET_FILE:mpi_scenarios>)
set(properties PROPERTIES RUN_SERIAL TRUE LABELS mpi)

foreach(scenario
    hvcore_owns_mpi application_owns_mpi application_finalizes_first borrowed_communicator
    thread_single thread_funneled thread_serialized thread_multiple stalls
    shutdown_while_training)
  add_timed_test(mpi.${scenario} COMMAND ${launch_mpi} 3 ${program} ${scenario} ${properties})
endforeach()

add_timed_test(mpi.foreign_launcher
  COMMAND ${launch_mpi} 1 ${program} foreign_launcher ${properties})
add_timed_test(mpi.huge COMMAND ${launch_mpi} 2 ${program} huge
  PROPERTIES LABELS mpi ${huge_test_properties})

function(add_failing_job scenario message)
  add_timed_test(mpi.${scenario}
    COMMAND ${CMAKE_COMMAND} -D "MESSAGE=${message}" ${expect_failure}
            ${launch_mpi} 3 ${program} ${scenario}
    ${properties})
endfunction()

add_failing_job(rank_dies "ignal 9|SIGKILL")
add_failing_job(rank_throws "rank 1 gave up|rank 1 left")
add_failing_job(elastic_rank_throws "rank 1 gave up|rank 1 left")
add_failing_job(rank_stops "timeout: .* in the middle of a collective.*the job ends here")
