# HVCORE_USE_COMPILED selects the mode that is measured. A build that has the tests too builds the
# benchmarks only on demand.
set_directory_properties(PROPERTIES EXCLUDE_FROM_ALL ${HVCORE_BUILD_TESTS})

foreach(benchmark footprint shapes simulation)
  add_executable(${benchmark} ${benchmark}.cpp)
  target_link_libraries(${benchmark} PRIVATE core)
endforeach()

add_executable(growth_benchmark growth.cpp)
target_include_directories(growth_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(growth_benchmark PRIVATE core every_backend)

# These benchmarks alternate between hvcore's collectives and MPI's.
if(TARGET hvcore::mpi)
  foreach(benchmark sweep step arithmetic async_start)
    add_executable(${benchmark} ${benchmark}.cpp)
    target_link_libraries(${benchmark} PRIVATE core hvcore::mpi)
  endforeach()
  if(HVCORE_USE_TORCH)
    add_executable(convnet_benchmark convnet.cpp)
    target_include_directories(convnet_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/examples)
    target_link_libraries(convnet_benchmark PRIVATE core hvcore::mpi libtorch)
  endif()
  if(TARGET hvcore::gloo)
    foreach(benchmark hosts hosts_sweep ping_pong)
      add_executable(${benchmark} ${benchmark}.cpp)
      target_link_libraries(${benchmark} PRIVATE core every_backend)
    endforeach()
  endif()
endif()

if(HVCORE_USE_CUDA)
  add_executable(gpu_benchmark gpu.cu)
  target_link_libraries(gpu_benchmark PRIVATE core hvcore::nccl)
  target_compile_options(gpu_benchmark PRIVATE $<$<CONFIG:>:-O2>)
  set_target_properties(gpu_benchmark PROPERTIES CUDA_ARCHITECTURES 80-virtual)
  target_include_directories(gpu_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests)
endif()

find_package(Eigen3 QUIET NO_MODULE)
find_package(ZLIB QUIET)
if(Eigen3_FOUND AND ZLIB_FOUND)
  add_executable(growth_demo_benchmark growth_demo.cpp)
  target_include_directories(growth_demo_benchmark
    PRIVATE ${PROJECT_SOURCE_DIR}/examples ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(growth_demo_benchmark PRIVATE core every_backend Eigen3::Eigen ZLIB::ZLIB)
  target_compile_definitions(growth_demo_benchmark PRIVATE EIGEN_NO_DEBUG)
endif()
