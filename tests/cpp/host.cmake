# These see the runtime as a host does: through the shared library and its public headers.
enable_language(C)
add_executable(host_c tests/cpp/host_c.c)
target_compile_options(host_c PRIVATE -std=c11 -pedantic-errors)
add_test(NAME host_c COMMAND host_c)
foreach(name host_c host_calls host_process host_requests)
  set_target_properties(${name} PROPERTIES LINK_LIBRARIES "fuseline::runtime;Threads::Threads")
  target_compile_definitions(${name} PRIVATE FUSELINE_FILES="${PROJECT_SOURCE_DIR}/tests/files")
endforeach()

# A sanitized library is not the one that ships, and loads only into a sanitized host.
if(NOT FUSELINE_SANITIZE)
  add_test(NAME installed_package COMMAND ${CMAKE_COMMAND}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DLIBRARY=$<TARGET_SONAME_FILE_NAME:fuseline>
    -DGENERATOR=${CMAKE_GENERATOR} -DMAKE=${CMAKE_MAKE_PROGRAM} -DNM=${CMAKE_NM}
    -P ${CMAKE_CURRENT_LIST_DIR}/package/check.cmake)
endif()
