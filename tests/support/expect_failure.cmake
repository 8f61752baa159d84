# Runs the command after `--`, which must exit with an error and print something that matches
# MESSAGE. With MOST_LINES, it may print at most that many lines.
# usage: cmake -D MESSAGE=regex [-D MOST_LINES=n] -P expect_failure.cmake -- command...

math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE ${last})
  if(in_command)
    list(APPEND command "${CMAKE_ARGV${index}}")
  elseif(CMAKE_ARGV${index} STREQUAL "--")
    set(in_command TRUE)
  endif()
endforeach()

execute_process(COMMAND ${command} RESULT_VARIABLE status OUTPUT_VARIABLE said ERROR_VARIABLE said)
if(status EQUAL 0 OR NOT said MATCHES "${MESSAGE}")
  message(FATAL_ERROR "Expected a failure that says '${MESSAGE}'; got status ${status}:\n${said}")
endif()

string(REGEX MATCHALL "\n" lines "${said}")
list(LENGTH lines line_count)
if(DEFINED MOST_LINES AND line_count GREATER MOST_LINES)
  message(FATAL_ERROR "Expected at most ${MOST_LINES} lines; got ${line_count}:\n${said}")
endif()
