target_sources(test_tiling PRIVATE ${PROJECT_SOURCE_DIR}/daemon/backend/cuda/tiling.c)

if(MATMULD_HAVE_CUDA)
  add_executable(every_layout every_layout.c)
  target_link_libraries(every_layout PRIVATE cuda_parts daemon)
endif()
