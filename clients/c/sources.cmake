# libmatmuld needs only the C library, so it takes the few files of proto/ that it uses.
file(GLOB library_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
foreach(name clock dtype product ring status utf8)
  cmake_path(SET source NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../proto/${name}.c)
  list(APPEND library_sources ${source})
endforeach()
add_library(matmuld_objects OBJECT ${library_sources})
