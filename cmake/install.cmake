include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/hvcore)

configure_package_config_file(cmake/hvcoreConfig.cmake.in hvcoreConfig.cmake
  INSTALL_DESTINATION ${package_dir})
# A program written for one release works with every later one.
write_basic_package_version_file(hvcoreConfigVersion.cmake
  COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/hvcore DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS hvcore EXPORT hvcoreTargets)
install(EXPORT hvcoreTargets NAMESPACE hvcore:: DESTINATION ${package_dir})
install(FILES
  cmake/hvcoreComponents.cmake
  ${PROJECT_BINARY_DIR}/hvcoreConfig.cmake
  ${PROJECT_BINARY_DIR}/hvcoreConfigVersion.cmake
  DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/hvcore)
