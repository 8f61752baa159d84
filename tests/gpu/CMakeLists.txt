# The same sources run on the stand-in, or with HVCORE_USE_CUDA on a real GPU.

if(HVCORE_USE_CUDA)
  set(gpu_library hvcore::nccl)
else()
  add_subdirectory(stand_in)
  set(gpu_library stand_in)
endif()

function(use_gpu_library target)
  target_link_libraries(${target} PRIVATE test_support ${gpu_library})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  if(NOT HVCORE_USE_CUDA)
    get_target_property(sources ${target} SOURCES)
    set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  endif()
endfunction()

set(properties RUN_SERIAL TRUE SKIP_RETURN_CODE 77)

# Under a sanitizer the suite takes too long, and gpu_tests covers each link.
if(NOT HVCORE_SANITIZERS)
  add_executable(gpu_conformance_shm conformance_shm.cu)
  use_gpu_library(gpu_conformance_shm)
  foreach(run nccl.1 nccl.3 ipc.3 staged.2)
    string(REPLACE . ";" arguments ${run})
    add_timed_test(gpu.conformance.${run} COMMAND gpu_conformance_shm ${arguments}
      PROPERTIES ${properties} TIMEOUT 300)
  endforeach()
endif()

function(add_test_under_mpi name ranks program)
  add_timed_test(gpu.conformance.${name}
    COMMAND ${launch_mpi} ${ranks} $<TARGET_FILE:${program}> ${ARGN}
    PROPERTIES ${properties} LABELS longest SKIP_REGULAR_EXPRESSION "Skipped: there is no GPU")
endfunction()

if(TARGET hvcore::mpi AND NOT HVCORE_SANITIZERS)
  foreach(host any hierarchy)
    add_executable(gpu_conformance_${host} conformance_${host}.cu)
    use_gpu_library(gpu_conformance_${host})
    build_for(longest gpu_conformance_${host})
    target_link_libraries(gpu_conformance_${host} PRIVATE every_backend)
  endforeach()
  add_test_under_mpi(nccl_over_mpi.3 3 gpu_conformance_any nccl)
  add_test_under_mpi(staged_over_mpi.3 3 gpu_conformance_any staged)
  set_tests_properties(gpu.conformance.nccl_over_mpi.3 gpu.conformance.staged_over_mpi.3
    PROPERTIES ENVIRONMENT HVCORE_BACKEND=mpi)
  add_test_under_mpi(nccl_within_mpi.2+2 4 gpu_conformance_hierarchy nccl 2)
  add_test_under_mpi(ipc_within_mpi.2+1 3 gpu_conformance_hierarchy ipc 2)
  if(TARGET hvcore::gloo)
    add_timed_test(gpu.conformance.nccl_over_gloo.2
      COMMAND ${on_hosts} --ranks 00 $<TARGET_FILE:gpu_conformance_any> nccl
      PROPERTIES ${properties} LABELS longest ENVIRONMENT HVCORE_BACKEND=gloo)
  endif()
endif()

add_executable(gpu_tests all.cu)
use_gpu_library(gpu_tests)
target_link_libraries(gpu_tests PRIVATE catch_main)
catch_discover_tests(gpu_tests TEST_PREFIX gpu. TEST_SPEC "~[huge]"
  PROPERTIES TIMEOUT ${default_timeout} ${properties})

if(HVCORE_USE_CUDA)
  add_timed_test(gpu.huge COMMAND gpu_tests [huge] PROPERTIES ${properties})
endif()

if(TARGET fashion_mnist AND NOT HVCORE_USE_CUDA)
  add_executable(fashion_mnist_cuda ${PROJECT_SOURCE_DIR}/examples/fashion_mnist/main.cu)
  use_gpu_library(fashion_mnist_cuda)
  build_for(longest fashion_mnist_cuda)
  target_link_libraries(fashion_mnist_cuda PRIVATE fashion_mnist_common)
endif()
if(TARGET fashion_mnist)
  add_timed_test(gpu.trainer
    COMMAND ${PROJECT_SOURCE_DIR}/tests/examples/check-trainer on_gpu $<TARGET_FILE:fashion_mnist>
            ${HVCORE_FASHION_MNIST} $<TARGET_FILE:fashion_mnist_cuda>
    PROPERTIES ${properties} LABELS longest)
endif()

if(HVCORE_BUILD_BENCHMARKS AND NOT HVCORE_USE_CUDA)
  add_executable(gpu_benchmark ${PROJECT_SOURCE_DIR}/benchmarks/gpu.cu)
  use_gpu_library(gpu_benchmark)
  build_for(long gpu_benchmark)
endif()
if(HVCORE_BUILD_BENCHMARKS)
  add_timed_test(gpu.benchmark_runs COMMAND gpu_benchmark 1 PROPERTIES ${properties} LABELS long)
endif()
