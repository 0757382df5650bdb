# memopt_library(<name> <folder> <libraries>...) builds every source under a
# folder.
function(memopt_library name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PRIVATE .)
  memopt_use_mlir(${name})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

memopt_library(memopt_support Support memopt_toolkit MLIRIR)
memopt_library(memopt_graph Dialect/Graph memopt_support MLIRArithDialect
               MLIRMathDialect MLIRSideEffectInterfaces)
memopt_library(memopt_exec Dialect/Exec memopt_graph)

# Debian's ONNX predates node metadata, so the schema comes from the wheel.
find_program(PROTOC protoc REQUIRED)
find_path(ONNX_SCHEMA_DIR onnx.proto HINTS ${MEMOPT_SITE_PACKAGES}/onnx REQUIRED)
add_custom_command(
  OUTPUT onnx.pb.cc onnx.pb.h
  COMMAND ${PROTOC} --cpp_out=lite:. -I${ONNX_SCHEMA_DIR} onnx.proto
  DEPENDS ${ONNX_SCHEMA_DIR}/onnx.proto)
add_library(memopt_onnx STATIC onnx.pb.cc)
target_include_directories(memopt_onnx SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(memopt_onnx PRIVATE -Os)
target_link_libraries(memopt_onnx PUBLIC -l:libprotobuf-lite.a)
memopt_library(memopt_import Import memopt_graph memopt_onnx MLIRFuncDialect
               MLIRTransforms)

file(GLOB solvers CONFIGURE_DEPENDS Planning/*.cpp)
add_library(memopt_planning STATIC ${solvers})
target_include_directories(memopt_planning PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(memopt_planning PRIVATE memopt_format)

memopt_library(memopt_analysis Analysis memopt_exec memopt_planning)
memopt_library(memopt_autodiff Autodiff memopt_analysis)
memopt_library(memopt_transforms Transforms memopt_autodiff MLIRPass
               MLIRTransforms)

memopt_library(memopt_report Report memopt_analysis)
memopt_library(memopt_driver Driver memopt_import memopt_transforms memopt_report
               MLIRParser)

include(../cmake/Kernels.cmake)
add_library(memopt_cuda_writers STATIC ${MEMOPT_CUDA_WRITERS})
target_link_libraries(memopt_cuda_writers PUBLIC memopt_format)
# They only join text, and the tools must stay small.
if(NOT MEMOPT_SANITIZE)
  target_compile_options(memopt_cuda_writers PRIVATE -Oz)
endif()
memopt_library(memopt_codegen Codegen memopt_report memopt_cuda_writers)

# Gives a library a function that returns the text of each file that matches.
function(memopt_embed library namespace function)
  file(GLOB_RECURSE texts CONFIGURE_DEPENDS ${ARGN})
  add_custom_command(
    OUTPUT ${function}.cpp
    COMMAND ${CMAKE_COMMAND} "-DFILES=${texts}" -DFUNCTION=${function}
            -DNAMESPACE=${namespace} -P ${PROJECT_SOURCE_DIR}/cmake/EmbedTexts.cmake
    DEPENDS ${texts} VERBATIM)
  target_sources(${library} PRIVATE ${function}.cpp)
endfunction()

# NVRTC compiles the kernels with each program's shapes, so they ship as text.
memopt_embed(memopt_cuda_writers memopt::codegen getKernelText
             ${PROJECT_SOURCE_DIR}/kernels/*.cu ${PROJECT_SOURCE_DIR}/base/Philox.h)
memopt_embed(memopt_report memopt getPageText Report/page/*)
