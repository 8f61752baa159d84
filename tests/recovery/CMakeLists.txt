# add_model_test(<name> holds|fails <definition>...)
function(add_model_test name)
  add_timed_test(recovery.model.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-model ${ARGN}
    PROPERTIES ${may_skip} LABELS long TIMEOUT 300)
endfunction()

add_model_test(3_ranks holds RANKS=3 DECISIONS=5)
add_model_test(4_ranks holds RANKS=4 DECISIONS=3)
add_model_test(can_recover_twice fails RANKS=3 DECISIONS=4 PROGRESS)
add_model_test(splits_without_quorum fails RANKS=3 DECISIONS=3 NO_QUORUM)
add_model_test(splits_without_moved fails RANKS=4 DECISIONS=4 NO_MOVED)
add_model_test(splits_without_excluded fails RANKS=3 DECISIONS=4 NO_EXCLUDED)
