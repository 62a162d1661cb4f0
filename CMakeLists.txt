cmake_minimum_required(VERSION 3.21...4.1)
project(jax_embag LANGUAGES CXX)

option(JAX_EMBAG_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "jax_embag needs GCC or Clang: its kernels use their vector extensions.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(embag_options INTERFACE)
target_include_directories(embag_options INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_options(embag_options INTERFACE
  -Wall -Wextra -Wshadow $<$<BOOL:${JAX_EMBAG_WERROR}>:-Werror>)

add_subdirectory(ffi/cpu)
