# Installs the files made at install time: those that name the prefix, which `cmake --install --prefix` may
# change, and the man pages, which quote the programs.
cmake_policy(VERSION 3.25)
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
  string(REGEX REPLACE "(MATMULD_CONFIG=|)/etc/(matmuld/matmuld.json)" "\"\\1${unit_etc}/\\2\"" content
                       "${content}")
  install_text("${content}" "${prefix}/lib/systemd/system" ${unit})
endforeach()

execute_process(COMMAND "${daemon}" --reference man OUTPUT_VARIABLE OPTIONS COMMAND_ERROR_IS_FATAL ANY)
file(READ "${source}/docs/man/matmuld.8.in" content)
string(REPLACE "@OPTIONS@\n" "${OPTIONS}" content "${content}")
string(REPLACE "/etc/matmuld" "${etc}/matmuld" content "${content}")
install_text("${content}" "${prefix}/share/man/man8" matmuld.8)

# Each command that `matmulctl --help` lists gets its own help as a subsection.
execute_process(COMMAND "${cli}" --help OUTPUT_VARIABLE help COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n  [a-z][a-z-]+" commands "${help}")
list(TRANSFORM commands STRIP)
foreach(command ${commands})
  execute_process(COMMAND "${cli}" ${command} --help OUTPUT_VARIABLE help COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\\" "\\e" help "${help}")
  string(REPLACE "-" "\\-" help "${help}")
  string(APPEND COMMANDS ".SS ${command}\n.nf\n${help}.fi\n")
endforeach()
file(READ "${source}/docs/man/matmulctl.1.in" content)
string(REPLACE "@COMMANDS@\n" "${COMMANDS}" content "${content}")
install_text("${content}" "${prefix}/share/man/man1" matmulctl.1)

if(EXISTS "$ENV{DESTDIR}${etc}/matmuld/matmuld.json")
  message(STATUS "Keeping: $ENV{DESTDIR}${etc}/matmuld/matmuld.json")
else()
  file(INSTALL "${source}/config/matmuld.json" DESTINATION "${etc}/matmuld")
endif()
