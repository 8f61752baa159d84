# Checks of the headers' structure: the order of the layers, what separate compilation keeps out of
# the public headers, and that each header compiles alone and provides its released names.

set(python python3 -B)  # -B leaves no cache in the source tree.
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(include ${PROJECT_SOURCE_DIR}/include)

add_timed_test(layers.order
  COMMAND ${python} ${here}/check_layers.py ${here}/layers.txt ${include}/hvcore)
add_timed_test(layers.separation
  COMMAND ${python} ${here}/check_separation.py ${here}/separation.txt ${include}/hvcore)
add_timed_test(layers.checks_can_fail
  COMMAND ${CMAKE_COMMAND} -E env CXX=${CMAKE_CXX_COMPILER} ${python} ${here}/test_checks.py)

# add_header_test(<name> <regex> LIBRARIES <target>... [PRECOMPILE <header>...] [PROPERTIES ...])
#
# Runs check_alone.py on the headers that match, with the flags that the libraries need.
function(add_header_test name regex)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" "LIBRARIES;PRECOMPILE;PROPERTIES")
  list(TRANSFORM given_PRECOMPILE PREPEND --precompile=)

  # This target is never built. It only collects the flags.
  set(target ${name}.flags)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${include}/hvcore/hvcore.hpp)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${target} PRIVATE every_backend ${given_LIBRARIES})

  # hvcore's own directory is not made a system directory, so that its warnings show.
  set(directories $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
  set(directories $<FILTER:${directories},EXCLUDE,^/usr/include$|^${include}$>)
  set(definitions $<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>)
  string(JOIN "\n" flags
    -std=c++20
    "'-I${include}'"
    $<JOIN:$<TARGET_PROPERTY:${target},COMPILE_OPTIONS>,\n>
    "$<$<BOOL:${definitions}>:-D$<JOIN:${definitions},\n-D>>"
    "$<$<BOOL:${directories}>:'-isystem$<JOIN:${directories},'\n'-isystem>'>"
    -O0)
  file(GENERATE OUTPUT ${target} CONTENT "${flags}\n" CONDITION $<COMPILE_LANGUAGE:CXX>)

  add_timed_test(${name}
    COMMAND ${python} ${here}/check_alone.py ${include}/hvcore ${released_names}
            --missing ${missing} --only ${regex} ${given_PRECOMPILE}
            -- ${CMAKE_CXX_COMPILER} @${CMAKE_CURRENT_BINARY_DIR}/${target}
    PROPERTIES TIMEOUT 600 ${given_PROPERTIES})
endfunction()

set(released_names ${PROJECT_SOURCE_DIR}/tests/compatibility/0.1.0/public_names.txt)
set(missing "^$")
foreach(component mpi gloo ucx oneccl)
  if(NOT TARGET hvcore::${component})
    string(APPEND missing "|${component}")
  endif()
endforeach()
if(NOT TARGET stand_in)
  string(APPEND missing "|cuda|nccl")
endif()

reserve_cores(all_cores ${cores})
add_header_test(layers.headers_alone "^(?!.*(torch|eigen))"
  LIBRARIES interop_libraries $<TARGET_NAME_IF_EXISTS:stand_in>
            $<TARGET_NAME_IF_EXISTS:hvcore::oneccl>
  PRECOMPILE backend.hpp detail/support/text.hpp
  PROPERTIES LABELS long ${all_cores})

# Eigen would take the stand-in for nvcc.
add_header_test(layers.headers_alone.eigen eigen LIBRARIES interop_libraries PROPERTIES LABELS long)

# LibTorch takes too long to parse for more than the one header that users include.
if(HVCORE_USE_TORCH)
  add_header_test(torch.header_alone "^interop/torch.hpp" LIBRARIES libtorch)
endif()
