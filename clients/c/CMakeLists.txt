include(sources.cmake)

set(symbols ${CMAKE_CURRENT_SOURCE_DIR}/matmuld.map)
add_library(libmatmuld SHARED $<TARGET_OBJECTS:matmuld_objects>)
set_target_properties(libmatmuld PROPERTIES OUTPUT_NAME matmuld VERSION ${PROJECT_VERSION} SOVERSION 0
                                            LINK_DEPENDS ${symbols})
target_link_options(libmatmuld PRIVATE LINKER:--version-script=${symbols})
target_link_libraries(libmatmuld PRIVATE Threads::Threads m)
add_library(matmuld_shared ALIAS libmatmuld)

# The archive holds one object whose inner names are local, so that they cannot clash with a program's.
set(whole ${CMAKE_CURRENT_BINARY_DIR}/matmuld.o)
add_custom_command(
  OUTPUT ${whole}
  COMMAND ${CMAKE_LINKER} -r -o ${whole} $<TARGET_OBJECTS:matmuld_objects>
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden ${whole}
  DEPENDS matmuld_objects $<TARGET_OBJECTS:matmuld_objects>
  COMMAND_EXPAND_LISTS)
add_library(matmuld_static STATIC ${whole})
set_target_properties(matmuld_static PROPERTIES OUTPUT_NAME matmuld LINKER_LANGUAGE C
                                                ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_link_libraries(matmuld_static INTERFACE Threads::Threads m)

foreach(name one_row control_loop search)
  add_executable(example_${name} examples/${name}.c)
  target_include_directories(example_${name} PRIVATE .)
  target_link_libraries(example_${name} PRIVATE matmuld_static)
  set_target_properties(example_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()
