# What a C or C++ host gets: the shared library with its headers and CMake package, and fuseline-run.
file(GLOB api_sources CONFIGURE_DEPENDS csrc/api/*.cpp)
add_library(fuseline_api OBJECT ${api_sources})
target_link_libraries(fuseline_api PUBLIC fuseline_runtime)
set_target_properties(fuseline_api PROPERTIES UNITY_BUILD ON)

add_library(fuseline SHARED)
add_library(fuseline::runtime ALIAS fuseline)
target_link_libraries(fuseline PRIVATE fuseline_api fuseline_runtime)
target_compile_features(fuseline INTERFACE cxx_std_20)
target_include_directories(fuseline INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>)
set_target_properties(fuseline PROPERTIES EXPORT_NAME runtime SOVERSION 1)
# It exports the C interface alone, and is never unloaded, because its threads outlive programs.
if(APPLE)
  target_link_options(fuseline PRIVATE "LINKER:-exported_symbol,_fuseline_*")
else()
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: fuseline_*; local: *; };\n")
  target_link_options(fuseline PRIVATE
    LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map LINKER:-z,nodelete)
endif()

# It has the runtime within it, so that it works wherever it is put.
add_library(fuseline_npy OBJECT csrc/run/npy.cpp)
target_link_libraries(fuseline_npy PUBLIC fuseline_runtime)
add_executable(fuseline-run csrc/run/main.cpp csrc/run/outputs.cpp)
target_link_libraries(fuseline-run PRIVATE fuseline_npy fuseline_api)

if(SKBUILD)
  set(bin ${SKBUILD_SCRIPTS_DIR})
  set(lib fuseline/lib)
  set(include fuseline/include)
  set(links NAMELINK_SKIP) # A wheel holds no symbolic links.
  # With no Python to say where NVIDIA's wheels are, these look beside their own.
  set(nvidia nvidia/cu13/lib nvidia/cudnn/lib nvidia/cuda_nvrtc/lib nvidia/cublas/lib)
  set(site lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages)
  list(TRANSFORM nvidia PREPEND "$ORIGIN/../../" OUTPUT_VARIABLE from_lib)
  list(TRANSFORM nvidia PREPEND "$ORIGIN/../${site}/" OUTPUT_VARIABLE from_bin)
  set_target_properties(fuseline PROPERTIES INSTALL_RPATH "${from_lib}")
  set_target_properties(fuseline-run PROPERTIES INSTALL_RPATH "${from_bin}")
else()
  include(GNUInstallDirs)
  set(bin ${CMAKE_INSTALL_BINDIR})
  set(lib ${CMAKE_INSTALL_LIBDIR})
  set(include ${CMAKE_INSTALL_INCLUDEDIR})
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(fuselineConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS fuseline EXPORT fuselineConfig
        LIBRARY DESTINATION ${lib} ${links} INCLUDES DESTINATION ${include})
# In place of the link, -lfuseline finds a linker script. Apple's linker reads none, and gets a copy.
if(SKBUILD AND APPLE)
  install(FILES $<TARGET_FILE:fuseline> DESTINATION ${lib} RENAME libfuseline.dylib)
elseif(SKBUILD)
  file(GENERATE OUTPUT script/libfuseline.so CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:fuseline>)\n")
  install(FILES ${PROJECT_BINARY_DIR}/script/libfuseline.so DESTINATION ${lib})
endif()
install(TARGETS fuseline-run DESTINATION ${bin})
install(DIRECTORY csrc/include/ DESTINATION ${include})
install(EXPORT fuselineConfig NAMESPACE fuseline:: DESTINATION ${lib}/cmake/fuseline)
install(FILES ${PROJECT_BINARY_DIR}/fuselineConfigVersion.cmake DESTINATION ${lib}/cmake/fuseline)
