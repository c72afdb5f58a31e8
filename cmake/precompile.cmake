# A third of the time that a source takes to compile goes into these headers. Only the sanitizers' builds precompile
# them, so a source that forgets an #include still fails in the ordinary build.
set(headers algorithm array bit charconv cmath cstring filesystem fmt/format.h functional map memory mutex numeric
            optional ranges set span string unordered_map variant vector)
list(TRANSFORM headers REPLACE .+ <\\0>)
target_precompile_headers(anybatch_base PRIVATE ${headers})

get_directory_property(targets DIRECTORY src BUILDSYSTEM_TARGETS)
list(REMOVE_ITEM targets anybatch anybatch_base anybatch_cli anybatch_internal)
foreach(target IN LISTS targets)
  target_precompile_headers(${target} REUSE_FROM anybatch_base)
endforeach()
