# The baselines in bench/ time their work with the same code as `matmulctl bench`.
add_library(timing STATIC histogram.c pace.c)
target_link_libraries(timing PUBLIC proto)

file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.c)
add_executable(matmulctl main.c args.c array.c ask.c cli.c gemm.c inspect.c print.c progress.c put.c top.c
                         ${bench_sources})
target_link_libraries(matmulctl PRIVATE matmuld_static timing PkgConfig::xxhash)
