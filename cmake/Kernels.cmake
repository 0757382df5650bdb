# Sorts the files of kernels/ by the start of their names, which says who builds
# them: every tool, the CPU back end, the CUDA back end, or the compiler.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH kernels)
cmake_path(APPEND kernels kernels)
file(GLOB_RECURSE MEMOPT_CPU_KERNELS CONFIGURE_DEPENDS ${kernels}/Cpu*.cpp)
file(GLOB_RECURSE MEMOPT_LIBRARY_KERNELS CONFIGURE_DEPENDS ${kernels}/Library*.cpp)
file(GLOB_RECURSE MEMOPT_CUDA_WRITERS CONFIGURE_DEPENDS ${kernels}/Cuda*.cpp)
file(GLOB_RECURSE MEMOPT_CONTRACTS CONFIGURE_DEPENDS ${kernels}/*.cpp)
list(REMOVE_ITEM MEMOPT_CONTRACTS ${MEMOPT_CPU_KERNELS} ${MEMOPT_LIBRARY_KERNELS}
     ${MEMOPT_CUDA_WRITERS})

# memopt_list_families(<file> <output>) writes MEMOPT_FAMILY(folder) for each
# folder that has the file, so that a new family is entered in no table.
function(memopt_list_families file output)
  file(GLOB found CONFIGURE_DEPENDS RELATIVE ${kernels} ${kernels}/*/${file})
  list(TRANSFORM found REPLACE "(.*)/.*" "MEMOPT_FAMILY(\\1)\n")
  list(JOIN found "" lines)
  file(CONFIGURE OUTPUT ${output} CONTENT "${lines}#undef MEMOPT_FAMILY\n")
endfunction()
