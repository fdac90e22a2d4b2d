# test_table_cli.py runs this against a daemon.
add_executable(table_cases table_cases.c)
target_link_libraries(table_cases PRIVATE matmuld_static PkgConfig::cmocka)
