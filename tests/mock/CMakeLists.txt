add_library(mock_device MODULE mock_device.c)
set_target_properties(mock_device PROPERTIES PREFIX "")
target_link_libraries(mock_device PRIVATE daemon)

add_library(failing_allocations MODULE failing_allocations.c)
set_target_properties(failing_allocations PROPERTIES PREFIX "")
