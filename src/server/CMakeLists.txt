find_package(Boost 1.74 CONFIG REQUIRED)
find_package(Protobuf REQUIRED)
pkg_check_modules(nghttp2 REQUIRED IMPORTED_TARGET libnghttp2)

protobuf_generate_cpp(messages_source messages_header protocol/messages.proto)
add_custom_target(server_messages DEPENDS ${messages_header})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(anybatch_server ${sources} ${messages_source})
set_target_properties(anybatch_server PROPERTIES OUTPUT_NAME anybatch-server RUNTIME_OUTPUT_DIRECTORY ..)
target_include_directories(anybatch_server SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(anybatch_server PRIVATE anybatch anybatch_internal Boost::headers nlohmann_json::nlohmann_json
                      PkgConfig::nghttp2 protobuf::libprotobuf ZLIB::ZLIB)
target_compile_options(anybatch_server PRIVATE -O1)
set_property(SOURCE routes/descriptions.cpp PROPERTY COMPILE_DEFINITIONS ANYBATCH_VERSION="${PROJECT_VERSION}")
# No inference passes through these, and they compile slowly.
set_source_files_properties(${messages_source} main.cpp models/config_file.cpp models/repository.cpp
                            routes/descriptions.cpp routes/metrics.cpp PROPERTIES COMPILE_OPTIONS -O0)
