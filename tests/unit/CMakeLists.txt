add_catch_program(unit_tests)
target_compile_definitions(unit_tests PRIVATE HVCORE_TEST_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_catch_tests(unit_tests unit 1)
