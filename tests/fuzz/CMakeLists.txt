# The program is header-only, so that the fuzzer sees the coverage of all of hvcore.
add_executable(fuzzer main.cpp)
target_include_directories(fuzzer PRIVATE ..)
target_link_libraries(fuzzer PRIVATE hvcore::hvcore)
set_optimization(fuzzer 0)
if(NOT HVCORE_SANITIZERS MATCHES address)
  set_target_properties(fuzzer PROPERTIES EXCLUDE_FROM_ALL TRUE)  # It is here only for clang-tidy.
  return()
endif()
target_compile_options(fuzzer PRIVATE -fsanitize=fuzzer)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

# The sockets have a network of their own, so that their many connections use up nobody's ports.
foreach(target variables control sockets commits)
  add_timed_test(fuzz.${target}
    COMMAND ${on_hosts} $<TARGET_FILE:fuzzer> -seed=1 -runs=5000 -max_len=512 -verbosity=0
    PROPERTIES ${may_skip} ENVIRONMENT FUZZ_TARGET=${target})
endforeach()
