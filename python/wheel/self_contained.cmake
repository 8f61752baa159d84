# What scripts/build-wheel adds to the package: a private copy of Gloo, and the licences of the code
# of others that the wheel then holds.

set(HVCORE_GLOO_LICENSE /usr/share/doc/libgloo-dev/copyright CACHE FILEPATH "Gloo's licence")

# Defines the target private_gloo, which a plugin links in place of hvcore::gloo.
function(add_private_gloo)
  find_package(Gloo REQUIRED CONFIG)
  set(namespace hvcore_gloo)
  set(copy ${PROJECT_BINARY_DIR}/lib${namespace}.so)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/copy_gloo.py)
  add_custom_command(OUTPUT ${copy} DEPENDS ${script} gloo
    COMMAND Python::Interpreter ${script} $<TARGET_FILE:gloo> ${copy} ${namespace})
  add_custom_target(copy_gloo DEPENDS ${copy})
  install(PROGRAMS ${copy} DESTINATION hvcore)

  # The macro makes Gloo's headers declare the names that the copy defines.
  add_library(private_gloo INTERFACE)
  add_dependencies(private_gloo copy_gloo)
  target_compile_definitions(private_gloo INTERFACE gloo=${namespace})
  target_include_directories(private_gloo SYSTEM INTERFACE ${GLOO_INCLUDE_DIRS})
  target_link_libraries(private_gloo INTERFACE ${copy})
endfunction()

function(install_licenses)
  set(folder ${SKBUILD_METADATA_DIR}/licenses)
  install(FILES ${HVCORE_GLOO_LICENSE} DESTINATION ${folder} RENAME LICENSE.gloo)

  file(GLOB of_nanobind ${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES "${of_nanobind}" DESTINATION ${folder} RENAME LICENSE.nanobind)

  # nanobind holds robin-map, and has its licence only as the first comment of each header.
  file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h header)
  string(REGEX MATCH "^[^#]*" comment "${header}")
  file(WRITE ${PROJECT_BINARY_DIR}/LICENSE.robin-map "${comment}")
  install(FILES ${PROJECT_BINARY_DIR}/LICENSE.robin-map DESTINATION ${folder})
endfunction()
