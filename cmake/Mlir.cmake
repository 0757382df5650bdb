find_package(MLIR REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "memopt needs MLIR 22, and found ${LLVM_PACKAGE_VERSION}")
endif()
find_program(MLIR_TBLGEN mlir-tblgen HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED
             NO_DEFAULT_PATH)

# Debian's MLIR archives ask for the 150 MB libLLVM.so. They use four of its
# components, which are linked statically in its place.
get_property(imported DIRECTORY PROPERTY IMPORTED_TARGETS)
list(FILTER imported INCLUDE REGEX "^MLIR")
foreach(target ${imported})
  get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
  if(libraries)
    list(TRANSFORM libraries REPLACE "^LLVM$" "memopt_llvm")
    set_target_properties(${target} PROPERTIES
                          INTERFACE_LINK_LIBRARIES "${libraries}")
  endif()
endforeach()

add_library(memopt_llvm INTERFACE)
foreach(component Remarks BitstreamReader Support Demangle)
  target_link_libraries(memopt_llvm INTERFACE
                        ${LLVM_LIBRARY_DIR}/libLLVM${component}.a)
endforeach()
target_link_libraries(memopt_llvm INTERFACE -l:libz.a -l:libzstd.a
                      Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(memopt_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS}
                           ${MLIR_INCLUDE_DIRS} ${PROJECT_BINARY_DIR}/include)
target_include_directories(memopt_llvm INTERFACE ${PROJECT_SOURCE_DIR}/include)

# memopt_tablegen(<td file> <output> <mlir-tblgen arguments>...)
add_custom_target(memopt_generated)
function(memopt_tablegen source output)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${output})
  cmake_path(GET path PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(
    OUTPUT ${path}
    COMMAND ${MLIR_TBLGEN} ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}/include
            -I${PROJECT_BINARY_DIR}/include
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} --write-if-changed
            -o ${path} -d ${path}.d
    DEPENDS ${source} DEPFILE ${path}.d)
  string(MAKE_C_IDENTIFIER "generate_${output}" name)
  add_custom_target(${name} DEPENDS ${path})
  add_dependencies(memopt_generated ${name})
endfunction()

# Gives a target MLIR's headers, precompiled. -O2 would double the build time
# of code that spends its own in MLIR's libraries.
function(memopt_use_mlir target)
  add_dependencies(${target} memopt_generated)
  target_link_libraries(${target} PUBLIC memopt_llvm)
  target_compile_options(${target} PRIVATE -O1 -fPIC
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  if(TARGET memopt_precompiled AND NOT target STREQUAL memopt_precompiled)
    target_precompile_headers(${target} REUSE_FROM memopt_precompiled)
  endif()
endfunction()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/Precompiled.cpp CONTENT "")
add_library(memopt_precompiled OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
memopt_use_mlir(memopt_precompiled)
set(precompiled
  <mlir/Bytecode/BytecodeOpInterface.h> <mlir/IR/Builders.h>
  <mlir/IR/BuiltinOps.h> <mlir/IR/IRMapping.h> <mlir/IR/OpImplementation.h>
  <mlir/Interfaces/SideEffectInterfaces.h> <mlir/Pass/Pass.h>
  <llvm/Support/FormatVariadic.h>)
target_precompile_headers(memopt_precompiled PRIVATE ${precompiled})
# Another checkout should find the same objects in ccache. So it hashes this file
# in place of the precompiled header, which holds its own path, and clang is not
# also told to include the header's source, whose path ccache would keep.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  set(CMAKE_CXX_COMPILE_OPTIONS_USE_PCH -Xclang -include-pch -Xclang <PCH_FILE>)
endif()
file(WRITE
  ${PROJECT_BINARY_DIR}/CMakeFiles/memopt_precompiled.dir/cmake_pch.hxx.pch.sum
  "${precompiled} ${LLVM_PACKAGE_VERSION} ${CMAKE_CXX_COMPILER_VERSION}")
