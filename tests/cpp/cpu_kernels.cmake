# The kernels take another path for each vector width, so each test is also built for the widths
# that this machine has beyond the baseline, with the flags of generated code.
set(kernel_flags -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv
                 -fno-strict-aliasing -Wno-psabi)
set(kernel_flags_native -march=native -mprefer-vector-width=512)
set(kernel_flags_avx2 -march=native -mno-avx512f)
foreach(part math gemm integer_gemm attention)
  set(name cpu_kernels_${part})
  target_compile_options(${name} PRIVATE ${kernel_flags})
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    foreach(width native avx2)
      add_executable(${name}_${width} tests/cpp/${name}.cpp)
      target_compile_options(${name}_${width} PRIVATE ${kernel_flags} ${kernel_flags_${width}})
      add_test(NAME ${name}_${width} COMMAND ${name}_${width})
    endforeach()
  endif()
endforeach()
