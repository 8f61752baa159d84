# A framework in miniature that keeps its own copy of hvcore's headers. Two of its shared libraries
# use them, both hide their symbols, and its users see nothing of hvcore but the exceptions.
cmake_minimum_required(VERSION 3.22)
project(mini LANGUAGES CXX)

set(MINI_VENDORED_HVCORE ${CMAKE_CURRENT_SOURCE_DIR}/../../include CACHE PATH
  "A copy of hvcore's include/, such as third_party/hvcore")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
find_package(Threads REQUIRED)

add_library(mini_vendored INTERFACE)
target_include_directories(mini_vendored SYSTEM INTERFACE ${MINI_VENDORED_HVCORE})
target_compile_features(mini_vendored INTERFACE cxx_std_20)
target_link_libraries(mini_vendored INTERFACE Threads::Threads)

add_library(mini_runtime SHARED runtime.cpp)
add_library(mini_layers SHARED layers.cpp)
add_executable(mini_train main.cpp)
target_link_libraries(mini_runtime PRIVATE mini_vendored)
target_link_libraries(mini_layers PRIVATE mini_vendored)
target_link_libraries(mini_train PRIVATE mini_runtime mini_layers mini_vendored)
