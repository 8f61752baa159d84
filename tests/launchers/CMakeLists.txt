# python/tests/test_launchers.py runs the cases of torchrun and hvrun, which need Python.

add_executable(launcher_probe probe.cpp)
target_link_libraries(launcher_probe PRIVATE test_support every_backend)
set_optimization(launcher_probe 0)
build_for(long launcher_probe)

set(here ${CMAKE_CURRENT_SOURCE_DIR})
add_timed_test(launchers.slurm
  COMMAND ${here}/on-slurm ${here}/slurm-cases $<TARGET_FILE:launcher_probe>
  PROPERTIES ${may_skip} LABELS long TIMEOUT 300)
add_timed_test(launchers.variables
  COMMAND ${on_hosts} ${here}/variable-cases $<TARGET_FILE:launcher_probe>
  PROPERTIES ${may_skip} LABELS long)
add_timed_test(launchers.ucx
  COMMAND ${on_hosts} --rate 100mbit ${here}/ucx-cases $<TARGET_FILE:launcher_probe> SLEEPS
  PROPERTIES ${may_skip} LABELS long)

set(HVCORE_OTHER_UCX "" CACHE PATH "The lib directory of another version of UCX, to test with too")
if(HVCORE_OTHER_UCX)
  add_timed_test(launchers.other_ucx
    COMMAND ${on_hosts} --rate 100mbit ${here}/ucx-cases $<TARGET_FILE:launcher_probe>
            ${HVCORE_OTHER_UCX}
    SLEEPS PROPERTIES ${may_skip} LABELS long)
endif()
