add_executable(footprint footprint.cpp)
target_link_libraries(footprint PRIVATE hvcore::hvcore)

# These take turns with MPI's own collectives.
if(TARGET hvcore::mpi)
  foreach(benchmark sweep step)
    add_executable(${benchmark} ${benchmark}.cpp)
    target_link_libraries(${benchmark} PRIVATE hvcore::mpi)
  endforeach()
endif()
