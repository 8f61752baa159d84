# Compiles every C++ snippet in the documentation. A snippet that starts with #include is a file of
# its own. Any other is the body of a function that `run_snippets` calls on three ranks.
# python/tests/test_docs.py runs the Python snippets.

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
list(FILTER pages EXCLUDE REGEX "/tutorial.md$")  # tests/examples/check-tutorial runs its programs.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})

add_executable(run_snippets run_snippets.cpp)
target_include_directories(run_snippets SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(run_snippets PRIVATE core)
set_optimization(run_snippets 0)
add_timed_test(docs.snippets COMMAND run_snippets)

function(add_whole_file name code)
  if(code MATCHES "backends/(nccl|cuda)")
    set(gpu stand_in)
  endif()
  if((code MATCHES "backends/mpi" AND NOT TARGET hvcore::mpi) OR
     (code MATCHES "backends/ucx" AND NOT TARGET hvcore::ucx) OR
     (code MATCHES "backends/gloo" AND NOT TARGET hvcore::gloo) OR (gpu AND NOT TARGET stand_in))
    return()
  endif()
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "@code@" @ONLY)
  add_library(snippet_${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  set_target_properties(snippet_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  set_optimization(snippet_${name} 0)
  target_link_libraries(snippet_${name} PRIVATE core every_backend ${gpu})
endfunction()

foreach(page IN LISTS pages)
  file(READ ${page} rest)
  cmake_path(GET page STEM stem)
  set(number 0)
  while(rest MATCHES "```cpp\n([^`]*)```(.*)")
    set(code "${CMAKE_MATCH_1}")
    set(rest "${CMAKE_MATCH_2}")
    math(EXPR number "${number} + 1")
    if(code MATCHES "^#include")
      add_whole_file(${stem}_${number} "${code}")
    else()
      string(APPEND bodies "[](communicator<shm_backend>& comm) {\n${code}},\n")
    endif()
  endwhile()
endforeach()
file(CONFIGURE OUTPUT snippets.inc CONTENT "@bodies@" @ONLY)

# The README shows the lines for LibTorch as a diff. torch_on_hosts.cpp runs the result of it.
file(READ ${PROJECT_SOURCE_DIR}/README.md readme)
if(NOT readme MATCHES "```diff(\n[^`]*)```")
  message(FATAL_ERROR "README.md has no diff for tests/docs/torch_on_hosts.cpp to run.")
endif()
string(REGEX REPLACE "\n-[^\n]*" "" code "${CMAKE_MATCH_1}")
string(REGEX REPLACE "\n[+ ]" "\n" code "${code}")
string(REGEX MATCHALL "#include [^\n]*\n" includes "${code}")
string(CONCAT includes ${includes})
string(REGEX REPLACE "#include [^\n]*\n" "" code "${code}")
file(CONFIGURE OUTPUT torch_includes.inc CONTENT "@includes@" @ONLY)
file(CONFIGURE OUTPUT torch_lines.inc CONTENT "@code@" @ONLY)
