add_library(anybatch SHARED)
add_library(anybatch::anybatch ALIAS anybatch)
target_compile_features(anybatch PUBLIC cxx_std_20)
target_include_directories(anybatch PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(anybatch PRIVATE -Wl,-Bsymbolic-functions)

# What code inside the project compiles against; users see only include/.
add_library(anybatch_internal INTERFACE)
target_include_directories(anybatch_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(anybatch_internal INTERFACE fmt::fmt)

# One folder of the library. Only a HOT one, where a run spends its time, gets -O3: the rest compiles twice as fast.
function(add_layer name)
  cmake_parse_arguments(layer "HOT" "" "LINKS" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_library(anybatch_${name} OBJECT ${sources})
  target_link_libraries(anybatch_${name} PRIVATE anybatch_internal ${layer_LINKS})
  target_compile_options(anybatch_${name} PRIVATE $<$<CONFIG:Release>:$<IF:$<BOOL:${layer_HOT}>,-O3,-O1>>)
  target_link_libraries(anybatch PRIVATE anybatch_${name})
endfunction()

add_layer(base HOT LINKS TBB::tbb PkgConfig::xxhash)
add_layer(graph)
add_layer(interpreter HOT LINKS PkgConfig::hwy)
add_layer(builder)
add_layer(plan)
add_layer(onnx)
add_layer(passes)
add_layer(cpu HOT LINKS PkgConfig::hwy)
# Their hundreds of unrolled tiles take many minutes to compile with every check, so only their addresses are watched.
set_source_files_properties(cpu/kernels/depthwise.cpp cpu/kernels/finish.cpp cpu/kernels/gemm.cpp PROPERTIES
                            SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_OPTIONS $<$<CONFIG:Sanitize>:-fno-sanitize=undefined,fuzzer-no-link>)
add_layer(cuda LINKS ${CMAKE_DL_LIBS})
add_layer(data HOT LINKS JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::exif PkgConfig::minizip PkgConfig::stb
          PkgConfig::tiff PkgConfig::utf8proc PkgConfig::webp)
add_layer(run)
add_layer(batching)
add_layer(calibration)
file(GLOB statistics CONFIGURE_DEPENDS calibration/statistics/*.cpp)  # These read every value of every tensor.
set_source_files_properties(${statistics} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
add_layer(engine LINKS nlohmann_json::nlohmann_json)
set_property(SOURCE engine/engine.cpp PROPERTY COMPILE_DEFINITIONS ANYBATCH_VERSION="${PROJECT_VERSION}")
add_layer(diagnostics LINKS nlohmann_json::nlohmann_json)
add_layer(detect HOT)

file(GLOB kernel_sources CONFIGURE_DEPENDS cuda/kernels/*.cuh)
add_custom_command(
  OUTPUT kernel_sources.inc
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels -DOUTPUT=kernel_sources.inc
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_sources})
target_sources(anybatch_cuda PRIVATE kernel_sources.inc)
set_source_files_properties(cuda/driver/compiler.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(anybatch_cli ${cli_sources})
set_target_properties(anybatch_cli PROPERTIES OUTPUT_NAME anybatch)
target_link_libraries(anybatch_cli PRIVATE anybatch anybatch_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(anybatch_cli PRIVATE ANYBATCH_VERSION="${PROJECT_VERSION}")
target_compile_options(anybatch_cli PRIVATE -O1)
set_source_files_properties(cli/main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # Its parser runs once and compiles slowly.

add_subdirectory(server)
add_dependencies(anybatch_cli anybatch_server)
