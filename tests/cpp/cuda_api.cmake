set(FUSELINE_NVIDIA_INCLUDE_PATH "$ENV{FUSELINE_NVIDIA_INCLUDE_PATH}" CACHE STRING
    "Directories with the headers of CUDA, cuBLAS and cuDNN, separated by colons")
string(REPLACE ":" ";" nvidia_includes "${FUSELINE_NVIDIA_INCLUDE_PATH}")
foreach(name cuda_api_driver cuda_api_libraries)
  target_include_directories(${name} SYSTEM PRIVATE ${nvidia_includes})
endforeach()
