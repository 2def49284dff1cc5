# What `find_package(atb_py CONFIG)` gives: atb_add_kernels, which also builds the library's own kernels.
#
#   atb_add_kernels(<name> TILINGS <folder> SOURCES <file>... DESTINATION <folder> [PACKAGE <package>] [MATMUL])
#
# It builds libkernels_<isa>.so for each of ATB_ISAS, as the target <name>_<isa>, and installs them in DESTINATION.
# TILINGS is the package's `tiling` folder, and PACKAGE the package's name, by default <name>.
# MATMUL adds the matrix product, which takes long to compile.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

set(ATB_OPTIMIZE -O2 CACHE STRING "How hard to optimize the kernels")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(ATB_ISAS neon CACHE STRING "Instruction sets to compile the kernels for")
else()
  set(ATB_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to compile the kernels for")
endif()
# "native" stands for the best one that this machine runs, which spares a local build the others.
if(ATB_ISAS STREQUAL native)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null
    OUTPUT_VARIABLE _ATB_MACROS COMMAND_ERROR_IS_FATAL ANY)
  set(ATB_ISAS baseline)
  foreach(ROW "__aarch64__;neon" "__AVX2__;avx2" "__AVX512VL__;avx512")
    list(POP_FRONT ROW MACRO)
    if(_ATB_MACROS MATCHES ${MACRO})
      set(ATB_ISAS ${ROW})
    endif()
  endforeach()
endif()
if(NOT ATB_XSIMD_INCLUDE)
  set(ATB_XSIMD_INCLUDE "${CMAKE_CURRENT_LIST_DIR}/../include")
endif()

# Tiling structs are declared in Python. Unchanged headers keep their dates, so only changed kernels rebuild.
# Without site-packages (-S), no other atb-py can stand in for the one that this file belongs to.
function(_atb_generate_headers PACKAGE TILINGS OUTPUT)
  cmake_path(ABSOLUTE_PATH TILINGS)
  file(GLOB_RECURSE MODULES CONFIGURE_DEPENDS "${TILINGS}/*.py")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${MODULES})
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B -S "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/tiling_headers.py"
      ${PACKAGE} "${TILINGS}" "${OUTPUT}"
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(atb_add_kernels NAME)
  cmake_parse_arguments(PARSE_ARGV 1 ARG MATMUL "TILINGS;DESTINATION;PACKAGE" SOURCES)
  if(NOT ARG_TILINGS OR NOT ARG_SOURCES OR NOT ARG_DESTINATION OR ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "expected atb_add_kernels(<name> TILINGS <folder> SOURCES <file>... DESTINATION <folder>)")
  endif()
  if(NOT ARG_PACKAGE)
    set(ARG_PACKAGE ${NAME})
  endif()
  set(GENERATED "${CMAKE_CURRENT_BINARY_DIR}/generated")
  _atb_generate_headers(${ARG_PACKAGE} "${ARG_TILINGS}" "${GENERATED}/tiling")

  cmake_path(SET CPU NORMALIZE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../kernels/cpu")
  file(GLOB SHARED CONFIGURE_DEPENDS "${CPU}/common/*.cpp")
  if(ARG_MATMUL)
    file(GLOB PRODUCT CONFIGURE_DEPENDS "${CPU}/matmul/*.cpp")
    list(APPEND SHARED ${PRODUCT})
  endif()

  set(FLAGS_avx2 -march=x86-64-v3)
  # GCC 12's own intrinsics leave a value undefined on purpose, and it warns of that at every use.
  set(FLAGS_avx512 -march=x86-64-v4 -Wno-init-self)

  # One shared library per instruction set, so the linker cannot merge inline code across them.
  foreach(ISA IN LISTS ATB_ISAS)
    set(LIBRARY ${NAME}_${ISA})
    add_library(${LIBRARY} MODULE ${ARG_SOURCES} ${SHARED})
    target_include_directories(${LIBRARY} PRIVATE "${CPU}" "${GENERATED}")
    target_include_directories(${LIBRARY} SYSTEM PRIVATE "${ATB_XSIMD_INCLUDE}")
    target_precompile_headers(${LIBRARY} PRIVATE <xsimd/xsimd.hpp>)
    set_target_properties(${LIBRARY} PROPERTIES
      OUTPUT_NAME kernels_${ISA}
      CXX_STANDARD 20
      CXX_STANDARD_REQUIRED ON
      CXX_VISIBILITY_PRESET hidden
      VISIBILITY_INLINES_HIDDEN ON
      UNITY_BUILD_UNIQUE_ID registered)  # the one name that every kernel's file declares
    # No implicit contraction: every path through a kernel must round in the same places.
    target_compile_options(${LIBRARY} PRIVATE
      ${FLAGS_${ISA}} ${ATB_OPTIMIZE} -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fopenmp-simd
      -Wall -Wextra)
    # A forgotten MATMUL fails the build, and not the first call.
    target_link_options(${LIBRARY} PRIVATE LINKER:--no-undefined)
    install(TARGETS ${LIBRARY} LIBRARY DESTINATION "${ARG_DESTINATION}")
  endforeach()
endfunction()
