# OpenBLAS is for this benchmark only, so it is built where the library is found and never installed.
pkg_check_modules(openblas QUIET IMPORTED_TARGET openblas)
if(openblas_FOUND)
  add_executable(cpu_peer ${CMAKE_CURRENT_LIST_DIR}/cpu_peer.c)
  target_link_libraries(cpu_peer PRIVATE daemon PkgConfig::openblas)
endif()
