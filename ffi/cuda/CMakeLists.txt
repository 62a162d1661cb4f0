# Builds jax_embag._cuda, or returns, as JAX_EMBAG_CUDA says.
string(TOUPPER "${JAX_EMBAG_CUDA}" wanted)
if(NOT wanted MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "JAX_EMBAG_CUDA is '${JAX_EMBAG_CUDA}', but must be AUTO, ON or OFF.")
elseif(wanted STREQUAL OFF)
  return()
endif()

set(ask_host "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/build_host.py")

# Fails without a driver, and otherwise lists the visible GPUs' compute capabilities, as in 80;90.
execute_process(COMMAND ${ask_host} gpus
  RESULT_VARIABLE no_driver OUTPUT_VARIABLE visible OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(wanted STREQUAL AUTO AND no_driver)
  message(STATUS "jax_embag: no NVIDIA driver, so no CUDA kernels. JAX_EMBAG_CUDA=ON builds them.")
  return()
endif()

if(CMAKE_CUDA_COMPILER)
  set(name "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(name "$ENV{CUDACXX}")
else()
  execute_process(COMMAND ${ask_host} nvcc
    OUTPUT_VARIABLE name OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_program(nvcc NAMES "${name}" NO_CACHE)
if(NOT nvcc AND wanted STREQUAL ON)
  message(FATAL_ERROR "JAX_EMBAG_CUDA is ON, but nvcc was not found. pip fetches it, unless CUDACXX "
    "is set or build isolation is off. Or install the CUDA toolkit, 12 or later, and put nvcc on the "
    "PATH or name it in CUDACXX.")
elseif(NOT nvcc)
  message(WARNING "jax_embag: there is an NVIDIA driver but no nvcc, so no CUDA kernels.")
  return()
endif()

# NVIDIA's Python packages keep the runtime in lib, but their nvcc looks for it in lib64.
cmake_path(SET packaged_libraries NORMALIZE "${nvcc}/../../lib")
if(EXISTS "${packaged_libraries}/libcudart_static.a")
  set(ENV{LIBRARY_PATH} "${packaged_libraries}:$ENV{LIBRARY_PATH}")
  link_directories("${packaged_libraries}")
endif()

# nvcc refuses a C++ compiler that is newer than it knows. AUTO then builds only the CPU's kernels.
if(wanted STREQUAL AUTO AND NOT CMAKE_CUDA_COMPILER)
  set(ENV{CUDACXX} "${nvcc}")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
    message(WARNING "jax_embag: ${nvcc} does not work on this host, so no CUDA kernels. "
                    "Build with JAX_EMBAG_CUDA=ON to see why.")
    return()
  endif()
endif()
set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")

# A plain number gives machine code and PTX, which the driver compiles for any later GPU. CMake's
# `native` would leave the PTX out, and would fail on a GPU that is newer than nvcc.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known)
  set(architectures ${visible})
  foreach(capability IN LISTS visible)
    if(NOT known MATCHES "sm_${capability}\n")
      set(architectures "")
    endif()
  endforeach()
  if(NOT architectures)
    set(architectures 75-virtual 80-real 90-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
endif()
enable_language(CUDA)
message(STATUS "jax_embag: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES} with ${nvcc}")

file(GLOB operations CONFIGURE_DEPENDS ops/*.cu)
add_library(embag_cuda STATIC ${operations})
target_link_libraries(embag_cuda PUBLIC embag_options)
target_compile_options(embag_cuda PRIVATE
  --extended-lambda $<$<BOOL:${JAX_EMBAG_WERROR}>:--Werror=all-warnings>)
set_target_properties(embag_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
if(JAX_EMBAG_CUDA_REPORT)
  file(MAKE_DIRECTORY "${JAX_EMBAG_CUDA_REPORT}")
  target_compile_options(embag_cuda PRIVATE
    --resource-usage --keep "--keep-dir=${JAX_EMBAG_CUDA_REPORT}")
endif()

nanobind_add_module(_cuda NB_SUPPRESS_WARNINGS handlers.cc mailbox.cc)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE embag_cuda embag_operands)
# With the runtime linked in, the module loads without a driver and beside any release of CUDA.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _cuda LIBRARY DESTINATION jax_embag)
