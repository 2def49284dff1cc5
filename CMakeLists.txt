cmake_minimum_required(VERSION 3.20)
project(atb_py LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

option(ATB_HARNESS "Build the tests' stand-alone backend in place of the Python module" OFF)
set(ATB_PLAIN_TILE_ROWS 1 CACHE STRING "Of the tile in plain C++ that the harness runs: 12 is all of AVX-512's")
set(ATB_OPTIMIZE -O2 CACHE STRING "How hard to optimize the kernels")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(OpenMP REQUIRED)

set(CPU ${PROJECT_SOURCE_DIR}/kernels/cpu)
set(DESTINATION atb_py/kernels/cpu)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('pythran').submodule_search_locations[0])"
  OUTPUT_VARIABLE XSIMD_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# Tiling structs are declared in Python. Unchanged headers keep their dates, so only changed kernels rebuild.
# Without site-packages (-S), no installed atb-py can stand in for these sources.
set(GENERATED ${PROJECT_BINARY_DIR}/generated)
file(GLOB_RECURSE TILINGS CONFIGURE_DEPENDS tiling/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TILINGS})
execute_process(
  COMMAND ${Python_EXECUTABLE} -B -S cmake/tiling_headers.py ${GENERATED}/tiling
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(ATB_ISAS neon CACHE STRING "Instruction sets to compile the kernels for")
else()
  set(ATB_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to compile the kernels for")
endif()
set(FLAGS_avx2 -march=x86-64-v3)
# GCC 12's own intrinsics leave a value undefined on purpose, and it warns of that at every use.
set(FLAGS_avx512 -march=x86-64-v4 -Wno-init-self)

# One shared library per instruction set, so the linker cannot merge inline code across them.
file(GLOB_RECURSE KERNELS CONFIGURE_DEPENDS ${CPU}/*.cpp)
list(FILTER KERNELS EXCLUDE REGEX /cpu/runtime/)
foreach(ISA IN LISTS ATB_ISAS)
  add_library(kernels_${ISA} MODULE ${KERNELS})
  target_include_directories(kernels_${ISA} PRIVATE ${CPU} ${GENERATED})
  target_include_directories(kernels_${ISA} SYSTEM PRIVATE ${XSIMD_INCLUDE})
  target_precompile_headers(kernels_${ISA} PRIVATE <xsimd/xsimd.hpp>)
  # For CMAKE_UNITY_BUILD: the one name that every kernel's file declares.
  set_target_properties(kernels_${ISA} PROPERTIES UNITY_BUILD_UNIQUE_ID registered)
  # No implicit contraction: every path through a kernel must round in the same places.
  target_compile_options(kernels_${ISA} PRIVATE
    ${FLAGS_${ISA}} ${ATB_OPTIMIZE} -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
  if(ATB_HARNESS)
    target_compile_definitions(kernels_${ISA} PRIVATE ATB_PLAIN_TILE_ROWS=${ATB_PLAIN_TILE_ROWS})
  endif()
  install(TARGETS kernels_${ISA} LIBRARY DESTINATION ${DESTINATION})
endforeach()

if(ATB_HARNESS)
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
