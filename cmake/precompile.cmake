target_precompile_headers(anybatch_base PRIVATE cmake/standard_headers.hpp)

get_directory_property(targets DIRECTORY src BUILDSYSTEM_TARGETS)
list(REMOVE_ITEM targets anybatch anybatch_base anybatch_cli anybatch_internal)
foreach(target IN LISTS targets)
  target_precompile_headers(${target} REUSE_FROM anybatch_base)
endforeach()
