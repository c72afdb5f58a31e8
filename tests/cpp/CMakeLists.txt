find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(anybatch_tests ${sources})
target_link_libraries(anybatch_tests PRIVATE anybatch anybatch_internal GTest::gtest_main PkgConfig::hwy)
target_compile_options(anybatch_tests PRIVATE -O0)
target_compile_definitions(anybatch_tests PRIVATE ANYBATCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_test(NAME anybatch_tests COMMAND anybatch_tests)
