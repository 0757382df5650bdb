cmake_minimum_required(VERSION 3.25)
project(memopt_runtime LANGUAGES C CXX)
include(../cmake/Settings.cmake)

find_program(FLATC flatc REQUIRED)
set(schema_header ${CMAKE_CURRENT_BINARY_DIR}/generated/Program_generated.h)
add_custom_command(
  OUTPUT ${schema_header}
  COMMAND ${FLATC} --cpp --gen-object-api --scoped-enums
          -o ${CMAKE_CURRENT_BINARY_DIR}/generated
          ${CMAKE_CURRENT_SOURCE_DIR}/format/Program.fbs
  DEPENDS format/Program.fbs)

add_library(memopt_format STATIC format/AttentionForm.cpp
            format/Checksum.cpp format/DType.cpp format/Files.cpp
            format/Kernels.cpp format/Names.cpp format/Program.cpp
            format/Quantization.cpp format/RecurrenceForm.cpp
            format/Verify.cpp format/WindowForm.cpp format/Work.cpp
            ${schema_header})
# FlatBuffers accepts a list of longs at any multiple of 4, as x86-64 does.
if(MEMOPT_SANITIZE)
  set_source_files_properties(format/Program.cpp PROPERTIES COMPILE_OPTIONS
                              -fno-sanitize=alignment)
endif()
find_library(XXHASH_LIBRARY libxxhash.a REQUIRED)
target_link_libraries(memopt_format PRIVATE ${XXHASH_LIBRARY})
target_include_directories(memopt_format PUBLIC .)
target_include_directories(memopt_format SYSTEM PUBLIC
                           ${CMAKE_CURRENT_BINARY_DIR}/generated)

# What the compiler also needs of CUDA: NVRTC, and the name of the local GPU.
add_library(memopt_toolkit STATIC cuda/HostMemory.cpp)
target_link_libraries(memopt_toolkit PUBLIC memopt_format ${CMAKE_DL_LIBS})

add_library(memopt_runtime STATIC
  core/Adapter.cpp core/Api.cpp core/ArenaChecker.cpp core/Bitsandbytes.cpp
  core/Checkpoint.cpp core/Dataset.cpp core/Feeder.cpp core/Json.cpp core/Merge.cpp
  core/Lanes.cpp core/NamedWeights.cpp core/Predictions.cpp core/Profile.cpp
  core/Quantize.cpp core/Safetensors.cpp core/Session.cpp
  core/Values.cpp core/WeightSource.cpp core/Weights.cpp
  cpu/Attention.cpp cpu/AttentionPattern.cpp
  cpu/CpuBackend.cpp cpu/Dequantize.cpp cpu/Fused.cpp
  cpu/Indexing.cpp cpu/Matmul.cpp cpu/Reductions.cpp cpu/ScalarOps.cpp
  cpu/Convolution.cpp cpu/Pool.cpp cpu/Recurrence.cpp
  cpu/Tensor.cpp cpu/ThreadPool.cpp
  ranks/MpiPeers.cpp ranks/Peers.cpp ranks/Placement.cpp ranks/Socket.cpp
  ranks/SocketPeers.cpp)
# Only Open MPI's header is needed. Without it, ranks use sockets under mpirun.
find_path(OPEN_MPI_INCLUDE_DIR mpi_portable_platform.h
          HINTS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE} PATH_SUFFIXES openmpi/include)
if(OPEN_MPI_INCLUDE_DIR)
  set_source_files_properties(ranks/MpiPeers.cpp PROPERTIES
    COMPILE_DEFINITIONS MEMOPT_WITH_MPI
    COMPILE_OPTIONS -isystem${OPEN_MPI_INCLUDE_DIR})
endif()
# Contraction would make a result depend on how a loop was vectorized.
target_compile_options(memopt_runtime PRIVATE -ffp-contract=off -fno-math-errno)
find_library(BLIS_LIBRARY libblis.a PATH_SUFFIXES blis-serial REQUIRED)
find_path(BLIS_INCLUDE_DIR blis.h PATH_SUFFIXES blis-serial blis REQUIRED)
target_include_directories(memopt_runtime SYSTEM PRIVATE ${BLIS_INCLUDE_DIR})
target_include_directories(memopt_runtime PUBLIC include)
target_link_libraries(memopt_runtime PUBLIC memopt_toolkit
  PRIVATE ${BLIS_LIBRARY} nlohmann_json::nlohmann_json Threads::Threads)

if(MEMOPT_CUDA_FOUND)
  target_sources(memopt_toolkit PRIVATE cuda/Library.cpp cuda/Toolkit.cpp)
  target_sources(memopt_runtime PRIVATE cuda/Attention.cpp cuda/Copies.cpp cuda/CudaBackend.cpp cuda/Device.cpp
    cuda/GeneratedKernels.cpp cuda/Kernel.cpp cuda/Matmul.cpp cuda/Probe.cpp
    cuda/Convolution.cpp cuda/Cudnn.cpp cuda/Recurrence.cpp
    cuda/BatchPipe.cpp cuda/Branches.cpp
    cuda/Communicator.cpp cuda/Recording.cpp cuda/TimedRecording.cpp)
  list(TRANSFORM MEMOPT_CUDA_INCLUDE_DIRS REPLACE "include$" "lib"
       OUTPUT_VARIABLE library_dirs)
  list(JOIN library_dirs ":" library_dirs)
  set_source_files_properties(cuda/Library.cpp PROPERTIES COMPILE_DEFINITIONS
                              MEMOPT_CUDA_LIBRARY_DIRS="${library_dirs}")
  # cudnn-frontend only builds plans, and takes minutes to optimize.
  set_source_files_properties(cuda/Attention.cpp PROPERTIES COMPILE_OPTIONS -O0
    COMPILE_DEFINITIONS
    "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING;CUDNN_FRONTEND_SKIP_JSON_LIB")
  foreach(target memopt_toolkit memopt_runtime)
    target_include_directories(${target} SYSTEM PRIVATE
                               ${MEMOPT_CUDA_INCLUDE_DIRS})
  endforeach()
else()
  target_sources(memopt_toolkit PRIVATE cuda/Absent.cpp)
endif()

add_library(memopt SHARED)
target_link_libraries(memopt PRIVATE
                      $<LINK_LIBRARY:WHOLE_ARCHIVE,memopt_runtime>)
file(CONFIGURE OUTPUT Shared.cpp CONTENT "")
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: memopt_*; local: *; };")
target_sources(memopt PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/Shared.cpp)
target_link_options(memopt PRIVATE
  -Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
install(TARGETS memopt EXPORT memopt INCLUDES DESTINATION include)
install(EXPORT memopt NAMESPACE memopt:: FILE memopt-config.cmake
        DESTINATION lib/cmake/memopt)
install(DIRECTORY include/memopt TYPE INCLUDE)
