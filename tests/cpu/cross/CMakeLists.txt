# The kernels and their tests alone, cross-compiled for aarch64 and run under qemu by `make test-arm`. No library of
# aarch64's is needed: fmt and Eigen are headers, and GoogleTest is compiled here from Debian's sources.
include(${PROJECT_SOURCE_DIR}/cmake/isa.cmake)
set(googletest /usr/src/googletest)

moraine_isa(neon)

add_library(gmock STATIC ${googletest}/googletest/src/gtest-all.cc ${googletest}/googlemock/src/gmock-all.cc
            ${googletest}/googlemock/src/gmock_main.cc)
target_include_directories(gmock SYSTEM PRIVATE ${googletest}/googletest ${googletest}/googlemock)
target_compile_options(gmock PRIVATE -O0 -w)
set_target_properties(gmock PROPERTIES UNITY_BUILD ON)

set(sources core/dtype.cpp core/error.cpp core/pages.cpp core/units.cpp core/utf8.cpp core/ops/kv_layout.cpp
    cpu/generic_kernels.cpp cpu/kernels.cpp cpu/probe/amx_probe.cpp tests/support/random_weights.cpp
    tests/cpu/simd/kernels_test.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
add_executable(kernel_tests ${sources} $<TARGET_OBJECTS:moraine_neon>)
target_compile_definitions(kernel_tests PRIVATE FMT_HEADER_ONLY)
target_compile_options(kernel_tests PRIVATE -O1)
target_include_directories(kernel_tests SYSTEM PRIVATE /usr/include/eigen3)
target_link_libraries(kernel_tests PRIVATE gmock)
set_source_files_properties(${PROJECT_SOURCE_DIR}/cpu/generic_kernels.cpp PROPERTIES
                            COMPILE_OPTIONS ${kernel_optimisation})

# Runs the tests of one instruction set on one of qemu's processors. It fails if any skips, or if the filter finds
# only one of its two suites.
function(moraine_emulated_test isa processor)
  add_test(NAME ${isa}.${processor} COMMAND ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu ${processor}
           $<TARGET_FILE:kernel_tests> --gtest_filter=*/${isa}:SelectKernelsTest.*)
  set_tests_properties(${isa}.${processor} PROPERTIES TIMEOUT 600 FAIL_REGULAR_EXPRESSION "SKIPPED;from 1 test suite")
endfunction()

moraine_emulated_test(neon neoverse-n1)
moraine_emulated_test(portable cortex-a72)  # Armv8.0, without dot products
add_test(NAME IsaObjects.ShareNoCode COMMAND ${PROJECT_SOURCE_DIR}/tests/cpu/share_no_code.sh
         $<TARGET_OBJECTS:moraine_neon> COMMAND_EXPAND_LISTS)
set_tests_properties(IsaObjects.ShareNoCode PROPERTIES ENVIRONMENT NM=${CMAKE_NM})
