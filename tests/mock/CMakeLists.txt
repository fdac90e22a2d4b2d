add_library(mock_device MODULE mock_device.c)
set_target_properties(mock_device PROPERTIES PREFIX "")
target_link_libraries(mock_device PRIVATE daemon)
