# Installs the package, moves it, checks its library, and builds and runs the examples against it.
function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(expect pattern)
  run(${ARGN})
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "${ARGN} printed:\n${output}")
  endif()
endfunction()

set(work ${BUILD}/package)
set(files ${SOURCE}/tests/files)
file(REMOVE_RECURSE ${work})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/first --component runtime --strip)
file(RENAME ${work}/first ${work}/prefix)

file(GLOB_RECURSE library ${work}/prefix/${LIBRARY})
if(CMAKE_HOST_LINUX)
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${library} RESOLVED_DEPENDENCIES_VAR needed)
  list(FILTER needed EXCLUDE REGEX "/(ld-linux.*|lib(c|m|dl|pthread|gcc_s|stdc[+][+]))[.]so")
  if(needed)
    message(FATAL_ERROR "The library needs ${needed}.")
  endif()
  expect("^(fuseline_[a-z_]+\n)+$" ${NM} --dynamic --defined-only --just-symbols ${library})
endif()

run(${CMAKE_COMMAND} -S ${SOURCE}/examples/cpp -B ${work}/examples -G ${GENERATOR}
    -DCMAKE_MAKE_PROGRAM=${MAKE} -DCMAKE_PREFIX_PATH=${work}/prefix "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
run(${CMAKE_COMMAND} --build ${work}/examples --parallel 1)
expect("^class 1: " ${work}/examples/classify ${files}/classifier.fuse ${files}/green.ppm)
expect("^0[.][01][0-9] from the goal; p50 " ${work}/examples/control ${files}/version3/policy.fuse)
expect("^A host links one small library, and runs one host[.]<end>\n$"
       ${work}/examples/generate ${files}/sentence.fuse ${files}/vocabulary.txt "A host")
expect("^p50 " ${work}/prefix/bin/fuseline-run ${files}/classifier.fuse ${files}/pixels.npy --repeat 1)
