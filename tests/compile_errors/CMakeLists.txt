set(compile ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -Werror -I${PROJECT_SOURCE_DIR}/include
  ${CMAKE_CURRENT_SOURCE_DIR}/misuse.cpp)

add_timed_test(compile_errors.control COMMAND ${compile})

function(add_mistake macro message)
  add_timed_test(compile_errors.${macro}
    COMMAND ${CMAKE_COMMAND} -D "MESSAGE=${message}" -D MOST_LINES=25 ${expect_failure}
            ${compile} -D${macro})
endfunction()

add_mistake(CONST_OUTPUT "hvcore: an output must not be const")
add_mistake(UNSUPPORTED_TYPE "hvcore: only float, .* can be reduced")
add_mistake(WRONG_SPACE "hvcore: this backend cannot use the tensor's memory space")
add_mistake(DIFFERENT_TYPES "must have the same element type")
add_mistake(DROPPED_REQUEST "nodiscard")
