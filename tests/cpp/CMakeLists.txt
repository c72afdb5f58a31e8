find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(anybatch_tests ${sources})
target_link_libraries(anybatch_tests PRIVATE anybatch anybatch_internal GTest::gtest_main PkgConfig::hwy)
target_compile_options(anybatch_tests PRIVATE $<$<CONFIG:Release>:-O0>)
target_compile_definitions(anybatch_tests PRIVATE ANYBATCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# In shards, since under a sanitizer one process would outlast all the fuzzers.
foreach(shard 0 1 2)
  add_test(NAME anybatch_tests_${shard} COMMAND anybatch_tests)
  set_property(TEST anybatch_tests_${shard} PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=3 GTEST_SHARD_INDEX=${shard})
endforeach()

if(CMAKE_CXX_FLAGS_SANITIZE MATCHES -fsanitize=thread)
  set_source_files_properties(../../src/base/system/threads.cpp TARGET_DIRECTORY anybatch_base PROPERTIES HEADER_FILE_ONLY ON)
  target_sources(anybatch_base PRIVATE races/plain_threads.cpp)
endif()
