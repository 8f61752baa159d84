# GCC's unique symbols would keep the plugin from being unloaded. Clang has none.
add_library(plugin MODULE EXCLUDE_FROM_ALL plugin.cpp)
target_link_libraries(plugin PRIVATE hvcore::hvcore)
target_compile_options(plugin PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
set_target_properties(plugin PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
set_optimization(plugin 0)

add_executable(plugin_host host.cpp)
target_link_libraries(plugin_host PRIVATE test_support ${CMAKE_DL_LIBS})
add_dependencies(plugin_host plugin)
set_optimization(plugin_host 0)
build_for(long plugin_host)
add_timed_test(plugin.unloading COMMAND plugin_host $<TARGET_FILE:plugin> PROPERTIES LABELS long)
