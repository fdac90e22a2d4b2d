if(MATMULD_HAVE_CUDA)
  add_executable(kernel_time kernel_time.c)
  target_link_libraries(kernel_time PRIVATE cuda_parts)
endif()
