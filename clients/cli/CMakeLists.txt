# The baselines in bench/ time their work with the same code as `matmulctl bench`.
add_library(timing STATIC histogram.c pace.c)
target_link_libraries(timing PUBLIC proto)

file(GLOB command_sources CONFIGURE_DEPENDS bench/*.c table/*.c)
add_executable(matmulctl main.c args.c array.c ask.c cli.c gemm.c inspect.c print.c progress.c put.c top.c
                         ${command_sources})
# The table commands send JSON through the library's inner calls, which libmatmuld.a hides.
target_link_libraries(matmulctl PRIVATE matmuld_objects Threads::Threads timing PkgConfig::sqlite PkgConfig::xxhash)
