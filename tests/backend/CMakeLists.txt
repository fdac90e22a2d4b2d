target_sources(test_tiling PRIVATE ${PROJECT_SOURCE_DIR}/daemon/backend/cuda/tiling.c)

if(MATMULD_HAVE_CUDA)
  add_executable(every_cut every_cut.c)
  target_link_libraries(every_cut PRIVATE cuda_parts daemon)
endif()
