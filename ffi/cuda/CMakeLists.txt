# Builds jax_embag._cuda, or returns, as JAX_EMBAG_CUDA says.
string(TOUPPER "${JAX_EMBAG_CUDA}" wanted)
if(NOT wanted MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "JAX_EMBAG_CUDA is '${JAX_EMBAG_CUDA}', but must be AUTO, ON or OFF.")
elseif(wanted STREQUAL OFF)
  return()
endif()

# Prints nothing without a driver, and 0 if the driver sees a GPU.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
  OUTPUT_VARIABLE driver OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(wanted STREQUAL AUTO AND driver STREQUAL "")
  message(STATUS "jax_embag: no NVIDIA driver, so no CUDA kernels. JAX_EMBAG_CUDA=ON builds them.")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV CUDA_PATH ENV CUDA_HOME /usr/local/cuda
               PATH_SUFFIXES bin)
elseif(NOT CMAKE_CUDA_COMPILER)
  find_program(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
endif()
if(NOT CMAKE_CUDA_COMPILER AND wanted STREQUAL ON)
  message(FATAL_ERROR "JAX_EMBAG_CUDA is ON, but nvcc was not found. Install the CUDA toolkit, "
                      "12 or later, and put nvcc on the PATH or name it in CUDACXX.")
elseif(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "jax_embag: there is an NVIDIA driver but no nvcc, so no CUDA kernels.")
  return()
endif()

# The driver compiles the first of the defaults for any GPU that the others do not serve.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  if(driver STREQUAL 0)
    set(CMAKE_CUDA_ARCHITECTURES native)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
  endif()
endif()
enable_language(CUDA)
message(STATUS "jax_embag: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")

add_library(embag_cuda STATIC
  ops/sort.cu ops/runs.cu ops/pool.cu ops/gradient.cu ops/max.cu ops/per_id.cu ops/copy.cu
  ops/counts.cu)
target_link_libraries(embag_cuda PUBLIC embag_options)
target_compile_options(embag_cuda PRIVATE
  --extended-lambda $<$<BOOL:${JAX_EMBAG_WERROR}>:--Werror=all-warnings>)
set_target_properties(embag_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
if(JAX_EMBAG_CUDA_REPORT)
  file(MAKE_DIRECTORY "${JAX_EMBAG_CUDA_REPORT}")
  target_compile_options(embag_cuda PRIVATE
    --resource-usage --keep "--keep-dir=${JAX_EMBAG_CUDA_REPORT}")
endif()

nanobind_add_module(_cuda NB_SUPPRESS_WARNINGS handlers.cc module.cc)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE embag_cuda embag_operands)
# With a runtime of its own, the module loads without a driver and beside any release of CUDA.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _cuda LIBRARY DESTINATION jax_embag)
