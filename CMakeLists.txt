cmake_minimum_required(VERSION 3.20)
project(atb_py LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

option(ATB_HARNESS "Build the tests' stand-alone backend in place of the Python module" OFF)
set(ATB_PLAIN_TILE_ROWS 1 CACHE STRING "Of the tile in plain C++ that the harness runs: 12 is all of AVX-512's")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(OpenMP REQUIRED)

set(CPU ${PROJECT_SOURCE_DIR}/kernels/cpu)
set(DESTINATION atb_py/kernels/cpu)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('pythran').submodule_search_locations[0])"
  OUTPUT_VARIABLE ATB_XSIMD_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

include(cmake/atb_py-config.cmake)
file(GLOB_RECURSE KERNELS CONFIGURE_DEPENDS ${CPU}/*.cpp)
list(FILTER KERNELS EXCLUDE REGEX "/cpu/(common|matmul|runtime)/")
atb_add_kernels(kernels PACKAGE atb_py TILINGS tiling SOURCES ${KERNELS} DESTINATION ${DESTINATION} MATMUL)

if(ATB_HARNESS)
  foreach(ISA IN LISTS ATB_ISAS)
    target_compile_definitions(kernels_${ISA} PRIVATE ATB_PLAIN_TILE_ROWS=${ATB_PLAIN_TILE_ROWS})
  endforeach()
  add_executable(harness tests/native/harness.cpp ${CPU}/runtime/executable.cpp)
  target_include_directories(harness PRIVATE ${CPU})
  target_compile_options(harness PRIVATE -O2 -Wall -Wextra)
  target_link_libraries(harness PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE ${CPU}/runtime/module.cpp ${CPU}/runtime/executable.cpp)
target_include_directories(_native PRIVATE ${CPU})
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION ${DESTINATION})

# Extensions are built with the very xsimd that the headers were written for.
install(DIRECTORY ${ATB_XSIMD_INCLUDE}/xsimd DESTINATION atb_py/include FILES_MATCHING PATTERN *.hpp)
install(FILES licenses/xsimd.txt DESTINATION atb_py/include/xsimd RENAME LICENSE)

# An editable install leaves the helper in the checkout, where find_package would not look.
if(SKBUILD_STATE STREQUAL editable)
  file(WRITE ${PROJECT_BINARY_DIR}/editable/atb_py-config.cmake
    "set(ATB_XSIMD_INCLUDE \"\${CMAKE_CURRENT_LIST_DIR}/../include\")\n"
    "include(\"${PROJECT_SOURCE_DIR}/cmake/atb_py-config.cmake\")\n")
  install(FILES ${PROJECT_BINARY_DIR}/editable/atb_py-config.cmake DESTINATION atb_py/cmake)
endif()
