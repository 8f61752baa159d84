add_timed_test(examples.hello COMMAND hello
  PROPERTIES PASS_REGULAR_EXPRESSION "rank 3 of 4: sum 6, average 1.5")

function(add_tutorial_test check)
  add_timed_test(examples.tutorial.${check}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-tutorial ${check} $<TARGET_FILE:tutorial_sum>
            $<TARGET_FILE:tutorial_fit>
    ${ARGN})
endfunction()

add_tutorial_test(one_host)
if(TARGET hvcore::ucx)
  add_tutorial_test(two_hosts PROPERTIES ${may_skip})
endif()

set(HVCORE_FASHION_MNIST /usr/share/datasets/fashion-mnist CACHE PATH "The gzipped data set")

function(add_trainer_test check)
  add_timed_test(examples.trainer.${check}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-trainer ${check} $<TARGET_FILE:fashion_mnist>
            ${HVCORE_FASHION_MNIST} ${ARGN}
    BUSY_CORES 2 PROPERTIES LABELS long)
endfunction()

add_trainer_test(accuracy)
add_trainer_test(lost_rank)
add_trainer_test(resumed)
add_trainer_test(same_curve)
add_trainer_test(data_files)
if(TARGET hvcore::gloo OR TARGET hvcore::ucx)
  add_trainer_test(resized ${on_hosts})
  set_tests_properties(examples.trainer.resized PROPERTIES ${may_skip})
endif()
if(TARGET hvcore::mpi)
  add_trainer_test(under_mpirun ${launch_mpi})
endif()

function(add_gpt_test check)
  add_timed_test(examples.gpt.${check}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-gpt ${check} $<TARGET_FILE:gpt>
            ${PROJECT_SOURCE_DIR}/LICENSE ${ARGN}
    BUSY_CORES 2)
endfunction()

if(TARGET gpt)
  add_gpt_test(same_training)
  add_gpt_test(learns)
  add_gpt_test(any_bytes)
  add_gpt_test(bad_input)
  if(TARGET hvcore::mpi)
    add_gpt_test(under_mpirun ${launch_mpi})
  endif()
endif()
