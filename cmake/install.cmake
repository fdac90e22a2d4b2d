# What `cmake --install` puts under a prefix, besides the CUDA module. The folders are fixed, because the
# daemon finds that module at ../lib/matmuld from its own file.
include(CMakePackageConfigHelpers)

install(TARGETS matmuld matmulctl RUNTIME DESTINATION bin)
install(TARGETS libmatmuld matmuld_static LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
install(FILES clients/c/matmuld.h DESTINATION include)

configure_file(cmake/matmuld.pc.in matmuld.pc @ONLY)
write_basic_package_version_file(matmuld-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/matmuld.pc DESTINATION lib/pkgconfig)
install(FILES cmake/matmuld-config.cmake ${PROJECT_BINARY_DIR}/matmuld-config-version.cmake
        DESTINATION lib/cmake/matmuld)

install(FILES systemd/matmuld.sysusers DESTINATION lib/sysusers.d RENAME matmuld.conf)
install(FILES systemd/matmuld.socket systemd/matmuld@.socket DESTINATION lib/systemd/system)
install(FILES docs/man/libmatmuld.3 DESTINATION share/man/man3)
install(DIRECTORY config/ DESTINATION share/doc/matmuld/config)
install(DIRECTORY docs DESTINATION share/doc/matmuld PATTERN man EXCLUDE)
install(FILES README.md DESTINATION share/doc/matmuld OPTIONAL)

install(CODE "set(source [[${PROJECT_SOURCE_DIR}]])
              set(daemon [[$<TARGET_FILE:matmuld>]])
              set(cli [[$<TARGET_FILE:matmulctl>]])")
install(SCRIPT cmake/install_generated.cmake)
