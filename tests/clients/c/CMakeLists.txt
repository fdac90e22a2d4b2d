# test_c_library.py runs this program's cases, one at a time, against a daemon.
add_executable(client_cases cases.c buffer_cases.c product_cases.c steady_cases.c wait_cases.c)
target_link_libraries(client_cases PRIVATE matmuld_static proto PkgConfig::cmocka)
target_link_options(client_cases PRIVATE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=send,--wrap=sendmsg,--wrap=recvmsg)

add_executable(test_client_text test_client_text.c $<TARGET_OBJECTS:matmuld_objects>)
target_link_libraries(test_client_text PRIVATE PkgConfig::cmocka PkgConfig::jansson Threads::Threads m)
add_test(NAME test_client_text COMMAND test_client_text)
