add_executable(conformance_shm on_shm.cpp)
add_executable(conformance_minimal on_minimal.cpp)
target_link_libraries(conformance_shm PRIVATE test_support)
target_link_libraries(conformance_minimal PRIVATE test_support)
target_compile_options(conformance_minimal PRIVATE -O1)

if(TARGET hvcore::mpi)
  add_executable(conformance_mpi on_mpi.cpp)
  target_link_libraries(conformance_mpi PRIVATE test_support hvcore::mpi)
endif()

# ThreadSanitizer sees the protocol only between threads.
if(HVCORE_SANITIZERS MATCHES thread)
  set(kind threads)
else()
  set(kind processes)
endif()

foreach(ranks 1 2 3 4 7)
  add_timed_test(conformance.shm.${ranks} COMMAND conformance_shm ${ranks} ${kind}
    PROPERTIES RUN_SERIAL TRUE)
  if(TARGET hvcore::mpi)
    add_timed_test(conformance.mpi.${ranks}
      COMMAND ${launch_mpi} ${ranks} $<TARGET_FILE:conformance_mpi>
      PROPERTIES RUN_SERIAL TRUE LABELS mpi)
  endif()
endforeach()
add_timed_test(conformance.minimal.3 COMMAND conformance_minimal 3 PROPERTIES RUN_SERIAL TRUE)
