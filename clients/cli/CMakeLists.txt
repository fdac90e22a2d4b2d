# The baselines in bench/ time their work with the same code as `matmulctl bench`.
add_library(timing STATIC histogram.c pace.c)
target_link_libraries(timing PUBLIC proto)
