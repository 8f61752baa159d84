add_executable(footprint footprint.cpp)
target_link_libraries(footprint PRIVATE hvcore::hvcore)

# These take turns with MPI's own collectives.
if(TARGET hvcore::mpi)
  foreach(benchmark sweep step)
    add_executable(${benchmark} ${benchmark}.cpp)
    target_link_libraries(${benchmark} PRIVATE hvcore::mpi)
  endforeach()
endif()

if(HVCORE_USE_CUDA)
  add_executable(gpu_benchmark gpu.cu)
  target_link_libraries(gpu_benchmark PRIVATE hvcore::nccl)
  target_include_directories(gpu_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests)
endif()
