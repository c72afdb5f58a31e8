# A precompiled header fits only sources that are optimised alike, so there is one for the hot layers and one for the rest.
target_precompile_headers(anybatch_base PRIVATE cmake/standard_headers.hpp)
target_precompile_headers(anybatch_graph PRIVATE cmake/standard_headers.hpp)

get_directory_property(targets DIRECTORY src BUILDSYSTEM_TARGETS)
list(REMOVE_ITEM targets anybatch anybatch_base anybatch_graph anybatch_cli anybatch_internal)
foreach(target IN LISTS targets)
  get_target_property(is_hot ${target} ANYBATCH_HOT)
  if(is_hot)
    target_precompile_headers(${target} REUSE_FROM anybatch_base)
  else()
    target_precompile_headers(${target} REUSE_FROM anybatch_graph)
  endif()
endforeach()
