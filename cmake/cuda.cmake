#The CUDA module, lib / matmuld / cuda.so.Sets MATMULD_HAVE_CUDA, and MATMULD_BUILT_TARGETS for the GPU check.
set(MATMULD_CUDA_TARGETS "sm_80;sm_90a;sm_100;sm_120;compute_80" CACHE STRING
    "What the kernels are built for: sm_NN for machine code, compute_NN for PTX")
option(MATMULD_SMALL_GPU "To time an L4's code path on a larger card: plan for 58 SMs and 99 KiB of shared memory" OFF)
set(MATMULD_BUILT_TARGETS "")
set(MATMULD_HAVE_CUDA OFF)
if(NOT MATMULD_CUDA)
  return()
endif()

find_package(CUDAToolkit 13 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublasLt)
  message(NOTICE "No CUDA 13 toolkit was found, so this build has only the CPU backend.\n"
                 "For the GPU, install NVIDIA's cuda-toolkit-13-0, or from conda-forge\n"
                 "  cuda-version=13.0 cuda-nvcc libcublas-dev cuda-cudart-static libnvjitlink-dev\n"
                 "then put nvcc on PATH and build again.")
  return()
endif()
set(MATMULD_HAVE_CUDA ON)
string(REGEX REPLACE "[,; ]+" ";" cuda_targets "${MATMULD_CUDA_TARGETS}")
list(JOIN cuda_targets "," MATMULD_BUILT_TARGETS)

foreach(target ${cuda_targets})
  if(NOT target MATCHES "^(sm|compute)_(([89][0-9]|[1-9][0-9][0-9])[af]?)$")
    message(FATAL_ERROR "MATMULD_CUDA_TARGETS: wanted names like sm_90a or compute_80, from 80 up; got ${target}")
  endif()
  list(APPEND machine_code -gencode=arch=compute_${CMAKE_MATCH_2},code=${target})
  list(APPEND linkable_code -gencode=arch=compute_${CMAKE_MATCH_2},code=lto_${CMAKE_MATCH_2})
endforeach()
list(REMOVE_DUPLICATES linkable_code)

#Nothing is contracted into an FMA, here or when an epilogue is linked, so both give the same bits.
set(nvcc_options -std=c++17 -O3 --fmad=false -I${PROJECT_SOURCE_DIR} -fatbin --threads 2)
if(MATMULD_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings)
endif()
set(fatbin_folder ${PROJECT_BINARY_DIR}/fatbin)
file(MAKE_DIRECTORY ${fatbin_folder})
file(GLOB kernel_headers CONFIGURE_DEPENDS kernels/*.h kernels/cuda/*.h kernels/cuda/*.cuh)

function(add_fatbin name source)
  set(fatbin ${fatbin_folder}/${name}.fatbin)
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_options} ${ARGN} ${PROJECT_SOURCE_DIR}/${source} -o ${fatbin}
    DEPENDS ${source} ${kernel_headers}
    COMMENT "Building CUDA kernels ${name}.fatbin"
    VERBATIM)
  set_property(SOURCE daemon/backend/cuda/kernels.c daemon/backend/cuda/table_kernels.c
               APPEND PROPERTY OBJECT_DEPENDS ${fatbin})
endfunction()
add_fatbin(product kernels/cuda/product.cu ${machine_code})
add_fatbin(product_ir kernels/cuda/product.cu -dc -DLINKED_EPILOGUE ${linkable_code})
add_fatbin(support kernels/cuda/support.cu ${machine_code})
file(GLOB kernel_headers CONFIGURE_DEPENDS kernels/*.h kernels/cuda/ptx.cuh kernels/cuda/block_select.cuh
     kernels/cuda/search/*)
add_fatbin(search kernels/cuda/search/search.cu ${machine_code})

file(GLOB cuda_sources CONFIGURE_DEPENDS daemon/backend/cuda/*.c)
list(FILTER cuda_sources EXCLUDE REGEX "/module\\.c$")
add_library(cuda_parts STATIC ${cuda_sources} daemon/backend/targets.c)
target_compile_definitions(cuda_parts PRIVATE MATMULD_BUILT_TARGETS="${MATMULD_BUILT_TARGETS}"
                                              FATBIN_FOLDER="${fatbin_folder}"
                                              $<$<BOOL:${MATMULD_SMALL_GPU}>:MATMULD_SMALL_GPU>)
target_link_libraries(cuda_parts PUBLIC proto CUDA::cublasLt CUDA::cudart_static stdc++)

add_library(cuda MODULE daemon/backend/cuda/module.c)
target_link_libraries(cuda PRIVATE cuda_parts)
target_link_options(cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
set_target_properties(cuda PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/matmuld
                                      INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS cuda LIBRARY DESTINATION lib/matmuld)

set_property(SOURCE daemon/epilogue/toolkit.c APPEND PROPERTY COMPILE_DEFINITIONS
             MATMULD_CUDA_ROOT="${CUDAToolkit_LIBRARY_ROOT}" MATMULD_CUDA_MAJOR="${CUDAToolkit_VERSION_MAJOR}")
