add_catch_program(torch_tests optimizer.cpp tensors.cpp)
target_link_libraries(torch_tests PRIVATE libtorch)
target_compile_options(torch_tests PRIVATE -O0)
catch_discover_tests(torch_tests TEST_PREFIX torch. PROPERTIES TIMEOUT ${default_timeout})

add_timed_test(torch.convnet
  COMMAND ${PROJECT_SOURCE_DIR}/tests/package/check-package convnet ${CMAKE_COMMAND}
          ${CMAKE_CXX_COMPILER}
  PROPERTIES TIMEOUT 600
  ENVIRONMENT "LIBTORCH=${TORCH_INSTALL_PREFIX};FASHION_MNIST=${HVCORE_FASHION_MNIST}")
