# Only this directory asks for components. They must reach the program in the directory above.
if(NOT GIT_URL)
  find_package(hvcore REQUIRED COMPONENTS ${COMPONENTS})
endif()

if(SHARED)
  add_library(library SHARED sum.cpp twice.cpp)
  target_compile_definitions(library PRIVATE IS_SHARED)
else()
  add_library(library STATIC sum.cpp twice.cpp)
endif()
target_link_libraries(library PUBLIC ${CORE})

foreach(component mpi gloo ucx)
  if(component IN_LIST COMPONENTS)
    target_compile_definitions(library INTERFACE EXPECT_${component})
    if(CORE STREQUAL hvcore::hvcore)  # hvcore::compiled brings the components with it.
      target_link_libraries(library PUBLIC hvcore::${component})
    endif()
  endif()
endforeach()

# A consumer of the installed package must be able to export its own targets.
if(NOT GIT_URL)
  install(TARGETS library EXPORT consumer)
  install(EXPORT consumer DESTINATION share/cmake/consumer)
endif()
