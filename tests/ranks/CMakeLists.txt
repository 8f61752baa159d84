add_catch_program(rank_tests EXCEPT allocations.cpp)
target_link_libraries(rank_tests PRIVATE nlohmann_json::nlohmann_json)
add_catch_tests(rank_tests ranks 2)
add_huge_test(ranks.huge rank_tests [huge])

# Only root can become another user.
add_timed_test(ranks.other_user
  COMMAND sh -c [[test "$(id -u)" = 0 || { echo needs root; exit 77; }; exec "$0" "[root]"]]
          $<TARGET_FILE:rank_tests>
  SLEEPS PROPERTIES ${may_skip})

# This program replaces operator new, as the sanitizers do.
if(NOT HVCORE_SANITIZERS)
  add_catch_program(allocation_tests allocations.cpp)
  add_catch_tests(allocation_tests ranks 2)
endif()
