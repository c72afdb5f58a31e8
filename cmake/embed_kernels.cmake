# Writes OUTPUT: one {name, text} initializer for each .cuh file in FOLDER, so that the library carries its kernels.
file(GLOB kernels "${FOLDER}/*.cuh")
set(entries "")
foreach(path IN LISTS kernels)
  cmake_path(GET path FILENAME name)
  file(READ "${path}" text)
  string(APPEND entries "{\"${name}\", R\"cuh(${text})cuh\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "${entries}")
