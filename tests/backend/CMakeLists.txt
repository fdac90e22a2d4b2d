target_sources(test_tiling PRIVATE ${PROJECT_SOURCE_DIR}/daemon/backend/cuda/tiling.c)

add_executable(search_check search_check.c)
target_link_libraries(search_check PRIVATE search_driver)
add_executable(search_check_tight search_check.c tight_screen.c)
target_link_libraries(search_check_tight PRIVATE search_driver)

if(MATMULD_HAVE_CUDA)
  add_executable(every_layout every_layout.c)
  target_link_libraries(every_layout PRIVATE cuda_parts daemon)

  add_executable(cuda_host cuda_host.c)
  target_link_libraries(cuda_host PRIVATE cuda_parts PkgConfig::cmocka)
  foreach(function cudaLaunchKernelExC launcher_run cudaStreamQuery cudaMemsetAsync cudaStreamBeginCapture)
    target_link_options(cuda_host PRIVATE LINKER:--wrap=${function})
  endforeach()
endif()
