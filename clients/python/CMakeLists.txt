# The Python package. In the project's build it is left in lib/python/. pip builds this folder by itself, which
# takes a C compiler and nothing of the daemon's.
cmake_minimum_required(VERSION 3.25)

if(SKBUILD)
  project(matmuld_python LANGUAGES C)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(Threads REQUIRED)
  set(CMAKE_C_STANDARD 17)
  set(CMAKE_C_VISIBILITY_PRESET hidden)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  set(root ${PROJECT_SOURCE_DIR}/../..)
  include_directories(${root})
  add_compile_definitions(_GNU_SOURCE MATMULD_RELEASE="${SKBUILD_PROJECT_VERSION}")
  include(${root}/clients/c/sources.cmake)
elseif(MATMULD_SANITIZE OR MATMULD_FUZZ)
  return() # an ordinary interpreter cannot load such a module
else()
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    message(STATUS "Leaving out the Python package: it needs Python 3.11 or later, with python3-dev")
    return()
  endif()
endif()

# Unlike libmatmuld.a, this archive leaves the library's inner names within the module's reach.
add_library(python_library STATIC $<TARGET_OBJECTS:matmuld_objects>)

Python_add_library(python_native MODULE native/buffer.c native/connection.c native/module.c native/request.c
                   native/parallel_copy.c native/gemm_call.c ../../proto/vector_value.c ../../proto/wide_row.c)
target_link_libraries(python_native PRIVATE python_library Threads::Threads m)
target_link_options(python_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(python_native PROPERTIES OUTPUT_NAME _native)
if(Python_SOABI MATCHES "^cpython-[0-9]+t") # free-threaded Python has no stable ABI
  set_target_properties(python_native PROPERTIES SUFFIX .${Python_SOABI}.so)
else()
  target_compile_definitions(python_native PRIVATE Py_LIMITED_API=0x030b0000)
  set_target_properties(python_native PROPERTIES SUFFIX .abi3.so)
endif()

if(SKBUILD)
  install(TARGETS python_native DESTINATION matmuld)
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/lib/python/matmuld)
set_target_properties(python_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS matmuld/*.py matmuld/*.pyi matmuld/py.typed)
add_custom_target(python_package ALL ${CMAKE_COMMAND} -E copy_if_different ${files} ${package} DEPENDS python_native)
