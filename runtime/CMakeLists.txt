cmake_minimum_required(VERSION 3.25)
project(memopt_runtime LANGUAGES C CXX)
include(../cmake/Settings.cmake)

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH root)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
include(../cmake/Kernels.cmake)
memopt_list_families(Contract.cpp ${generated}/Families.inc)
memopt_list_families(Cuda.cpp ${generated}/CudaFamilies.inc)
memopt_list_families(Library.cpp ${generated}/LibraryFamilies.inc)

find_program(FLATC flatc REQUIRED)
set(schemas ${root}/base/DType.fbs ${root}/runtime/format/Program.fbs)
set(schema_headers ${generated}/DType_generated.h ${generated}/Program_generated.h)
add_custom_command(
  OUTPUT ${schema_headers}
  COMMAND ${FLATC} --cpp --gen-object-api --scoped-enums -I ${root}/base
          -o ${generated} ${schemas}
  DEPENDS ${schemas})

file(GLOB sources CONFIGURE_DEPENDS ${root}/base/*.cpp format/*.cpp)
add_library(memopt_format STATIC ${sources} ${MEMOPT_CONTRACTS} ${schema_headers})
# Most of these is the JSON library, or the making of messages.
if(NOT MEMOPT_SANITIZE)
  set_source_files_properties(${root}/base/Json.cpp weights/Adapter.cpp
                              executor/Executor.cpp executor/Profile.cpp
                              cuda/Cards.cpp cuda/Probe.cpp ${MEMOPT_CONTRACTS}
                              PROPERTIES COMPILE_OPTIONS -Os)
endif()
# FlatBuffers accepts a list of longs at any multiple of 4, as x86-64 does.
if(MEMOPT_SANITIZE)
  set_source_files_properties(format/Program.cpp PROPERTIES COMPILE_OPTIONS
                              -fno-sanitize=alignment)
endif()
find_library(XXHASH_LIBRARY libxxhash.a REQUIRED)
target_link_libraries(memopt_format PRIVATE ${XXHASH_LIBRARY}
                      nlohmann_json::nlohmann_json Threads::Threads)
# Without this, the linker takes glibc's in place of base/OldLibc.cpp.
target_link_options(memopt_format INTERFACE -Wl,--undefined=arc4random)
target_include_directories(memopt_format PUBLIC . ${root})
target_include_directories(memopt_format SYSTEM PUBLIC ${generated})

# What the compiler also needs: NVRTC, the local GPU and host, and files of weights.
add_library(memopt_toolkit STATIC cuda/HostMemory.cpp executor/Values.cpp
            ranks/Placement.cpp weights/Safetensors.cpp)
target_link_libraries(memopt_toolkit PUBLIC memopt_format ${CMAKE_DL_LIBS}
                      PRIVATE nlohmann_json::nlohmann_json)

file(GLOB sources CONFIGURE_DEPENDS api/*.cpp cpu/*.cpp executor/*.cpp ranks/*.cpp
     train/*.cpp weights/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(Placement|Safetensors|Values).cpp$")
add_library(memopt_runtime STATIC ${sources} ${MEMOPT_CPU_KERNELS})
# Only Open MPI's header is needed. Without it, ranks use sockets under mpirun.
find_path(OPEN_MPI_INCLUDE_DIR mpi_portable_platform.h
          HINTS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE} PATH_SUFFIXES openmpi/include)
if(OPEN_MPI_INCLUDE_DIR)
  set_source_files_properties(ranks/MpiPeers.cpp PROPERTIES
    COMPILE_DEFINITIONS MEMOPT_WITH_MPI
    COMPILE_OPTIONS -isystem${OPEN_MPI_INCLUDE_DIR})
endif()
# Contraction would make a result depend on how a loop was vectorized.
foreach(library memopt_runtime memopt_toolkit)
  target_compile_options(${library} PRIVATE -ffp-contract=off -fno-math-errno)
endforeach()
find_library(BLIS_LIBRARY libblis.a PATH_SUFFIXES blis-serial REQUIRED)
find_path(BLIS_INCLUDE_DIR blis.h PATH_SUFFIXES blis-serial blis REQUIRED)
target_include_directories(memopt_runtime SYSTEM PRIVATE ${BLIS_INCLUDE_DIR})
target_include_directories(memopt_runtime PUBLIC include)
target_link_libraries(memopt_runtime PUBLIC memopt_toolkit
  PRIVATE ${BLIS_LIBRARY} nlohmann_json::nlohmann_json Threads::Threads)

if(MEMOPT_CUDA_FOUND)
  target_sources(memopt_toolkit PRIVATE cuda/Cards.cpp cuda/Library.cpp cuda/Nvml.cpp
                 cuda/Toolkit.cpp)
  file(GLOB sources CONFIGURE_DEPENDS cuda/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/(Absent|Cards|HostMemory|Library|Nvml|Toolkit).cpp$")
  target_sources(memopt_runtime PRIVATE ${sources} ${MEMOPT_LIBRARY_KERNELS})
  # A wheel is built in a temporary folder, which anyone could later make again.
  if(NOT SKBUILD)
    list(TRANSFORM MEMOPT_CUDA_INCLUDE_DIRS REPLACE "include$" "lib"
         OUTPUT_VARIABLE library_dirs)
    list(JOIN library_dirs ":" library_dirs)
  endif()
  set_source_files_properties(cuda/Library.cpp PROPERTIES COMPILE_DEFINITIONS
                              MEMOPT_CUDA_LIBRARY_DIRS="${library_dirs}")
  # cudnn-frontend only builds plans. It is large, and takes minutes at -O2.
  set_source_files_properties(${root}/kernels/attention/Library.cpp PROPERTIES
    COMPILE_OPTIONS -Oz COMPILE_DEFINITIONS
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
if(SKBUILD)
  install(TARGETS memopt DESTINATION memopt COMPONENT tools)
endif()
install(TARGETS memopt EXPORT memopt INCLUDES DESTINATION include)
install(EXPORT memopt NAMESPACE memopt:: FILE memopt-config.cmake
        DESTINATION lib/cmake/memopt)
install(DIRECTORY include/memopt TYPE INCLUDE)
