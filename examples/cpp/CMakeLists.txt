# cmake -S examples/cpp -B build/examples -Dfuseline_DIR="$(fuseline config --cmake-dir)"
cmake_minimum_required(VERSION 3.24)
project(fuseline_examples LANGUAGES CXX)

find_package(fuseline REQUIRED)

foreach(name classify control generate transcribe)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE fuseline::runtime)
endforeach()
