find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(anybatch_tests ${sources})
target_link_libraries(anybatch_tests PRIVATE anybatch anybatch_internal GTest::gtest_main PkgConfig::hwy)
target_compile_options(anybatch_tests PRIVATE $<$<CONFIG:Release>:-O0>)
target_compile_definitions(anybatch_tests PRIVATE ANYBATCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_test(NAME anybatch_tests COMMAND anybatch_tests)

if(CMAKE_CXX_FLAGS_SANITIZE MATCHES -fsanitize=thread)
  set_source_files_properties(../../src/base/system/threads.cpp TARGET_DIRECTORY anybatch_base PROPERTIES HEADER_FILE_ONLY ON)
  target_sources(anybatch_base PRIVATE races/plain_threads.cpp)
endif()
