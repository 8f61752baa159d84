# The install rules. They copy headers and package files, and compile nothing. An installation can
# be moved, since no file in it names its prefix.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/hvcore)
set(pkgconfig_dir ${CMAKE_INSTALL_DATADIR}/pkgconfig)

configure_package_config_file(cmake/hvcoreConfig.cmake.in hvcoreConfig.cmake
  INSTALL_DESTINATION ${package_dir})
# A program written for one release works with every later one.
write_basic_package_version_file(hvcoreConfigVersion.cmake
  COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

# hvcore.pc finds the prefix from its own directory. If a packager has given an absolute directory,
# cmake_path(APPEND) keeps that as it is.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX
  BASE_DIRECTORY "${CMAKE_INSTALL_FULL_DATADIR}/pkgconfig" OUTPUT_VARIABLE way_to_prefix)
set(pkgconfig_prefix [[${pcfiledir}]])
set(pkgconfig_includedir [[${prefix}]])
cmake_path(APPEND pkgconfig_prefix "${way_to_prefix}")
cmake_path(APPEND pkgconfig_includedir "${CMAKE_INSTALL_INCLUDEDIR}")
configure_file(cmake/hvcore.pc.in hvcore.pc @ONLY)

install(DIRECTORY include/hvcore DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS hvcore EXPORT hvcoreTargets)
install(EXPORT hvcoreTargets NAMESPACE hvcore:: DESTINATION ${package_dir})
install(FILES
  cmake/hvcoreCompiled.cmake
  cmake/hvcoreComponents.cmake
  ${PROJECT_BINARY_DIR}/hvcoreConfig.cmake
  ${PROJECT_BINARY_DIR}/hvcoreConfigVersion.cmake
  DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/hvcore.pc DESTINATION ${pkgconfig_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/hvcore)
