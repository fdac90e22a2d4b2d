add_executable(flood flood.c flood_caller.c)
target_link_libraries(flood PRIVATE timing Threads::Threads)

add_library(search_driver STATIC search_driver.c search_data.c)
target_link_libraries(search_driver PUBLIC daemon)
add_executable(search_time search_time.c)
target_link_libraries(search_time PRIVATE search_driver)

if(MATMULD_HAVE_CUDA)
  add_executable(cublas_peer cublas_peer.c cublas_trip.c)
  target_link_libraries(cublas_peer PRIVATE timing CUDA::cublasLt CUDA::cudart_static stdc++)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/kernel_time.cmake OPTIONAL)
include(${CMAKE_CURRENT_LIST_DIR}/cpu_peer.cmake OPTIONAL)
