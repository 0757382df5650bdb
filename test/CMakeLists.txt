find_package(GTest REQUIRED)

add_executable(runtime-test unit/ArenaCheckerTest.cpp unit/DatasetTest.cpp
               unit/FormatTest.cpp unit/HostMemoryTest.cpp unit/LanesTest.cpp
               unit/LoadingTest.cpp unit/PackingTest.cpp unit/PlanningTest.cpp
               unit/UseFromC.c)
target_link_libraries(runtime-test PRIVATE memopt_planning memopt_runtime
                      GTest::gtest_main)

if(MEMOPT_CUDA_FOUND)
  set(driver ${CMAKE_CURRENT_BINARY_DIR}/driver)
  add_library(simulated-driver SHARED unit/SimulatedDriver.cpp)
  set_target_properties(simulated-driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                        LIBRARY_OUTPUT_DIRECTORY ${driver} CXX_VISIBILITY_PRESET default)
  target_include_directories(simulated-driver SYSTEM PRIVATE ${MEMOPT_CUDA_INCLUDE_DIRS})
  target_sources(runtime-test PRIVATE unit/CardsTest.cpp unit/StagingTest.cpp)
  set_source_files_properties(unit/StagingTest.cpp PROPERTIES COMPILE_DEFINITIONS
                              MEMOPT_SIMULATED_DRIVER="${driver}")
  add_dependencies(runtime-test simulated-driver)
endif()

add_executable(compiler-test unit/AxesTest.cpp unit/SizeTest.cpp)
memopt_use_mlir(compiler-test)
target_link_libraries(compiler-test PRIVATE memopt_codegen memopt_runtime
                      memopt_driver GTest::gtest_main)

foreach(name runtime-test compiler-test)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                        ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endforeach()

set(venv ${PROJECT_SOURCE_DIR}/.venv/bin)
add_test(NAME lit COMMAND ${venv}/lit -sv ${CMAKE_CURRENT_SOURCE_DIR}/lit
         -Dbuild=${PROJECT_BINARY_DIR} -Dllvm_tools=${LLVM_TOOLS_BINARY_DIR})
# bitsandbytes would spend minutes compiling kernels that the tests call once.
set(environment MEMOPT_BUILD=${PROJECT_BINARY_DIR} TORCH_COMPILE_DISABLE=1)
# Most tests keep one core busy. On a GPU they would disturb each other's figures.
find_program(NVIDIA_SMI nvidia-smi)
if(NOT NVIDIA_SMI)
  set(workers -n 2 --dist worksteal)
  list(APPEND environment OMP_NUM_THREADS=1)
endif()
set(timeout 3000)
if(MEMOPT_SANITIZE)
  # Python loads the C API. It leaks, and ASan must find __cxa_throw at its start.
  list(APPEND environment "LD_PRELOAD=${MEMOPT_ASAN_LIBRARY}:libstdc++.so.6"
       ASAN_OPTIONS=detect_leaks=0)
  set(timeout 30000)
endif()
# A run writes 12 GB of models, and pytest would keep those of three runs.
add_test(NAME pytest COMMAND ${venv}/pytest -q ${workers}
         -o tmp_path_retention_policy=failed
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(pytest PROPERTIES TIMEOUT ${timeout}
                     ENVIRONMENT "${environment}")

add_subdirectory(fuzz)
