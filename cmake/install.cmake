# The library, the programs, the headers and a config for find_package(anybatch). A wheel holds the same, in anybatch/.
include(CMakePackageConfigHelpers)

set_target_properties(anybatch_cli anybatch_server PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS anybatch_cli anybatch_server DESTINATION bin)
install(TARGETS anybatch EXPORT anybatch DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY include/ DESTINATION include)

install(EXPORT anybatch NAMESPACE anybatch:: FILE anybatch-config.cmake DESTINATION lib/cmake/anybatch)
write_basic_package_version_file(anybatch-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/anybatch-config-version.cmake DESTINATION lib/cmake/anybatch)

install(FILES LICENSE DESTINATION share/licenses/anybatch)
if(ANYBATCH_BUNDLED_LICENSES)
  install(DIRECTORY ${ANYBATCH_BUNDLED_LICENSES}/ DESTINATION share/licenses/anybatch)
endif()
