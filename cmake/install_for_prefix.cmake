# Installs the files that name the prefix, which is known only now: `cmake --install --prefix` may change it.
get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
string(REGEX REPLACE "/$" "" prefix "${prefix}")
set(etc "${prefix}/etc")
if(prefix MATCHES "^/usr(/local)?$")
  set(etc /etc)
endif()

# Goes through a file of the wanted name, so that DESTDIR, the mode and the manifest are as for any other.
function(install_text text destination name)
  string(RANDOM scratch)
  set(scratch "$ENV{DESTDIR}${prefix}/.${scratch}")
  file(WRITE "${scratch}/${name}" "${text}")
  file(INSTALL "${scratch}/${name}" DESTINATION "${destination}" FILE_PERMISSIONS OWNER_READ OWNER_WRITE
       GROUP_READ WORLD_READ)
  file(REMOVE_RECURSE "${scratch}")
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
endfunction()

foreach(unit matmuld.service matmuld@.service)
  file(READ "${source}/systemd/${unit}" content)
  string(REPLACE "%" "%%" unit_prefix "${prefix}")
  string(REPLACE "%" "%%" unit_etc "${etc}")
  string(REGEX REPLACE "/usr/bin/(matmul[a-z]+)" "\"${unit_prefix}/bin/\\1\"" content "${content}")
  string(REGEX REPLACE "(MATMULD_CONFIG=)?/etc/(matmuld/matmuld.json)" "\"\\1${unit_etc}/\\2\"" content
                       "${content}")
  install_text("${content}" "${prefix}/lib/systemd/system" ${unit})
endforeach()

execute_process(COMMAND "${daemon}" --reference man OUTPUT_VARIABLE OPTIONS COMMAND_ERROR_IS_FATAL ANY)
file(READ "${source}/docs/man/matmuld.8.in" content)
string(REPLACE "@OPTIONS@\n" "${OPTIONS}" content "${content}")
string(REPLACE "/etc/matmuld" "${etc}/matmuld" content "${content}")
install_text("${content}" "${prefix}/share/man/man8" matmuld.8)

if(EXISTS "$ENV{DESTDIR}${etc}/matmuld/matmuld.json")
  message(STATUS "Keeping: $ENV{DESTDIR}${etc}/matmuld/matmuld.json")
else()
  file(INSTALL "${source}/config/matmuld.json" DESTINATION "${etc}/matmuld")
endif()
