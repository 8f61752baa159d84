add_executable(hello hello.cpp)
target_link_libraries(hello PRIVATE hvcore::hvcore)

add_executable(custom_backend custom_backend/main.cpp)
target_include_directories(custom_backend PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(custom_backend PRIVATE hvcore::hvcore)
target_compile_options(custom_backend PRIVATE -O1)

add_subdirectory(fashion_mnist)

# Projects of their own, which tests/package builds as such. Here they are only for the linter.
add_subdirectory(framework_fork EXCLUDE_FROM_ALL)
if(HVCORE_USE_TORCH)
  add_subdirectory(torch_convnet EXCLUDE_FROM_ALL)
endif()
