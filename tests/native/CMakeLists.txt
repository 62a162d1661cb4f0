add_executable(check_kernels
  case.cc floats.cc lookups.cc main.cc many_tables.cc runs.cc thread_pool.cc vocabulary.cc)
target_link_libraries(check_kernels PRIVATE embag_cpu)
# The references would otherwise take most of an unoptimized run, and of the build.
target_compile_options(check_kernels PRIVATE -O1 -fno-sanitize=address,undefined)
