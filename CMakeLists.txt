cmake_minimum_required(VERSION 3.25)
project(memopt VERSION 0.2.0 LANGUAGES C CXX)

include(cmake/Settings.cmake)

add_subdirectory(runtime)

include(cmake/Mlir.cmake)
add_subdirectory(include/memopt)
add_subdirectory(lib)
add_subdirectory(tools)

if(SKBUILD)
  include(cmake/Notices.cmake)
else()
  enable_testing()
  add_subdirectory(test)
endif()
