add_executable(footprint footprint.cpp)
target_link_libraries(footprint PRIVATE hvcore::hvcore)

add_executable(simulation simulation.cpp)
target_link_libraries(simulation PRIVATE hvcore::hvcore)

# These take turns with MPI's own collectives.
if(TARGET hvcore::mpi)
  foreach(benchmark sweep step)
    add_executable(${benchmark} ${benchmark}.cpp)
    target_link_libraries(${benchmark} PRIVATE hvcore::mpi)
  endforeach()
  if(TARGET hvcore::gloo)
    add_executable(hosts hosts.cpp)
    target_link_libraries(hosts PRIVATE every_backend)
  endif()
endif()

if(HVCORE_USE_CUDA)
  add_executable(gpu_benchmark gpu.cu)
  target_link_libraries(gpu_benchmark PRIVATE hvcore::nccl)
  target_include_directories(gpu_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests)
endif()
