# find_package(matmuld) gives the target matmuld::matmuld, the client library.
if(NOT TARGET matmuld::matmuld)
  # The real path, because /lib is a link to /usr/lib and there is no /include.
  get_filename_component(_matmuld_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_matmuld_prefix "${_matmuld_here}/../../.." ABSOLUTE)
  add_library(matmuld::matmuld SHARED IMPORTED)
  set_target_properties(matmuld::matmuld PROPERTIES IMPORTED_LOCATION "${_matmuld_prefix}/lib/libmatmuld.so"
                                                    INTERFACE_INCLUDE_DIRECTORIES "${_matmuld_prefix}/include")
  unset(_matmuld_here)
  unset(_matmuld_prefix)
endif()
