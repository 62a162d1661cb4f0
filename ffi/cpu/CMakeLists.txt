# embag_cpu knows nothing of XLA or Python; the module below adds both.
file(GLOB operations CONFIGURE_DEPENDS ops/*.cc)
add_library(embag_cpu STATIC huge_pages.cc isa.cc parallel.cc ${operations})
target_compile_options(embag_cpu PRIVATE -fno-math-errno -fno-trapping-math)
find_package(Threads REQUIRED)
target_link_libraries(embag_cpu PUBLIC embag_options Threads::Threads)

# Compiles the kernels once more, in the namespace embag::${isa}, with the given flags.
function(embag_add_isa isa)
  if(NOT isa IN_LIST EMBAG_ISAS AND NOT isa STREQUAL generic)
    return()
  endif()
  file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cc)
  add_library(embag_${isa} OBJECT ${kernels})
  target_link_libraries(embag_${isa} PRIVATE embag_options)
  target_compile_definitions(embag_${isa} PRIVATE
    EMBAG_ISA=${isa} EMBAG_ISA_HEADER="ffi/cpu/simd/${isa}.h")
  # The loops are unrolled and vectorised by hand, so -O3 would only lengthen the build.
  target_compile_options(embag_${isa} PRIVATE $<$<CONFIG:Release>:-O2> -fno-math-errno ${ARGN})
  target_sources(embag_cpu PRIVATE $<TARGET_OBJECTS:embag_${isa}>)
  string(TOUPPER ${isa} upper)
  target_compile_definitions(embag_cpu PRIVATE EMBAG_HAS_${upper})
endfunction()

# The compiler is asked, not CMAKE_SYSTEM_PROCESSOR, which names the host in a macOS cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" EMBAG_X86_64)
check_cxx_symbol_exists(__aarch64__ "" EMBAG_AARCH64)

embag_add_isa(generic)
if(EMBAG_X86_64)
  embag_add_isa(avx2 -mavx2 -mfma -mf16c)
  embag_add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(EMBAG_AARCH64)
  embag_add_isa(neon)
endif()

if(EMBAG_KERNEL_TESTS)
  return()
endif()
nanobind_add_module(_cpu NOMINSIZE NB_SUPPRESS_WARNINGS handlers.cc)
target_link_libraries(_cpu PRIVATE embag_cpu embag_operands)
install(TARGETS _cpu LIBRARY DESTINATION jax_embag)
