add_library(interop_libraries INTERFACE)
hvcore_find_or_return(Eigen3 "the tests of training" NO_MODULE)
hvcore_find_or_return(dlpack "the tests of training")
target_link_libraries(interop_libraries INTERFACE Eigen3::Eigen dlpack::dlpack)

add_catch_program(training_tests interop.cpp reducer.cpp sampler.cpp)
target_link_libraries(training_tests PRIVATE interop_libraries)
target_compile_options(training_tests PRIVATE -O1)
catch_discover_tests(training_tests TEST_PREFIX training. PROPERTIES TIMEOUT ${default_timeout})
