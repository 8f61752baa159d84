add_executable(hello hello.cpp)
target_link_libraries(hello PRIVATE hvcore::hvcore)

add_subdirectory(fashion_mnist)
