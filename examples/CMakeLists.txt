# A project of its own, as yours would be:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=WHERE_ANYBATCH_IS_INSTALLED && cmake --build build/examples
cmake_minimum_required(VERSION 3.16)
project(detect LANGUAGES CXX)

if(NOT TARGET anybatch::anybatch)
  find_package(anybatch 0.1 REQUIRED)
endif()

add_executable(detect detect.cpp)
target_link_libraries(detect PRIVATE anybatch::anybatch)
