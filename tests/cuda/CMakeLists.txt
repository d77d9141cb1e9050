moraine_tests(ops ${PROJECT_SOURCE_DIR}/tests/ops moraine_cpu moraine_cuda_loader)

# The simulator switches stacks with x86-64 instructions.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()

# The CUDA module's own sources, compiled as C++ against stand-ins for CUDA's headers.
get_target_property(module_sources moraine_cuda_sources INTERFACE_SOURCES)
set_source_files_properties(${module_sources} PROPERTIES LANGUAGE CXX)
file(GLOB simulator CONFIGURE_DEPENDS simulator/*.cpp)
add_library(moraine_cuda_simulated MODULE ${simulator})
target_link_libraries(moraine_cuda_simulated PRIVATE moraine_cuda_sources)
target_include_directories(moraine_cuda_simulated BEFORE PRIVATE simulator/include)
set(checks -fsanitize=alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero -fno-sanitize-recover=all)
target_compile_options(moraine_cuda_simulated PRIVATE
  -O1 -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas ${checks} "SHELL:-include cuda_runtime.h")
target_link_options(moraine_cuda_simulated PRIVATE ${checks})
set_target_properties(moraine_cuda_simulated PROPERTIES CXX_VISIBILITY_PRESET hidden)
add_dependencies(ops_tests moraine_cuda_simulated)
add_dependencies(engine_tests moraine_cuda_simulated)

moraine_tests(cuda ${CMAKE_CURRENT_SOURCE_DIR} moraine_cuda_loader)
target_sources(cuda_tests PRIVATE simulator/simt.cpp)
add_dependencies(cuda_tests moraine_cuda_simulated)
