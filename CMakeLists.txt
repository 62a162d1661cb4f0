cmake_minimum_required(VERSION 3.24...4.1)
project(jax_embag LANGUAGES CXX)

option(JAX_EMBAG_WERROR "Treat compiler warnings as errors" OFF)
set(JAX_EMBAG_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO with an NVIDIA driver")
set(JAX_EMBAG_CUDA_REPORT "" CACHE PATH "Keep nvcc's PTX in this folder, and print what kernels use")
option(EMBAG_KERNEL_TESTS "Build the CPU kernels' test program instead of the modules" OFF)
set(EMBAG_TEST_PROGRAM_DIR "" CACHE PATH "Also build that program, into this folder")
set(EMBAG_ISAS "avx2;avx512;neon" CACHE STRING "The instruction sets to build, where they apply")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "jax_embag needs GCC or Clang: its kernels use their vector extensions.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(embag_options INTERFACE)
target_include_directories(embag_options INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_options(embag_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${JAX_EMBAG_WERROR}>:-Werror>>")

if(EMBAG_KERNEL_TESTS)
  add_subdirectory(ffi/cpu)
  add_subdirectory(tests/native)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(embag_operands STATIC
  ffi/common/id_check.cc ffi/common/operands.cc ffi/common/run_operands.cc
  ffi/common/vocabulary_operands.cc)
target_include_directories(embag_operands SYSTEM PUBLIC "${JAXLIB_DIR}/include")
target_link_libraries(embag_operands PUBLIC embag_options)

add_subdirectory(ffi/cpu)
add_subdirectory(ffi/cuda)
if(EMBAG_TEST_PROGRAM_DIR)
  add_subdirectory(tests/native)
  set_target_properties(check_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${EMBAG_TEST_PROGRAM_DIR}")
endif()
