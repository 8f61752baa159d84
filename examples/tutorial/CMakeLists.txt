# These are the programs of docs/tutorial.md.
foreach(program sum fit)
  add_executable(tutorial_${program} ${program}.cpp)
  target_link_libraries(tutorial_${program} PRIVATE core every_backend)
  set_optimization(tutorial_${program} 0)
endforeach()
