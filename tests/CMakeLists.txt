find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_link_libraries(test_support PUBLIC moraine_io GTest::gmock)
target_compile_options(test_support PUBLIC -O1)
moraine_precompile(test_support <random> <gmock/gmock.h>)
set_source_files_properties(support/paths.cpp PROPERTIES COMPILE_DEFINITIONS MORAINE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# The fuzzers use these too.
file(GLOB text_support text/damaged_calls.cpp text/replies.cpp text/schemas.cpp
     text/vocabularies.cpp)
add_library(text_support STATIC ${text_support})
target_link_libraries(text_support PUBLIC moraine_text test_support)
moraine_share_precompiled(text_support test_support)
moraine_unity(text_support)

# Makes the program <name>_tests from the sources in `folder`. Further arguments are what it links.
function(moraine_tests name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/tests/cuda/simulator/")
  list(REMOVE_ITEM sources ${text_support})
  add_executable(${name}_tests ${sources})
  target_link_libraries(${name}_tests PRIVATE ${ARGN} test_support GTest::gmock_main)
  moraine_share_precompiled(${name}_tests test_support)
  moraine_unity(${name}_tests)
  gtest_discover_tests(${name}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 300)
endfunction()

moraine_tests(core core)
moraine_tests(io io)
moraine_tests(threads cpu/threads moraine_cpu)
moraine_tests(cpu cpu/simd moraine_cpu Eigen3::Eigen)
if(TARGET moraine_avx512)
  # The AVX-512 kernels again, through SIMDe, so that a processor with only AVX2 tests them too.
  moraine_isa(avx512_simde -DMORAINE_SIMDE -Wno-psabi -O1)
  target_sources(cpu_tests PRIVATE $<TARGET_OBJECTS:moraine_avx512_simde>)
  add_test(NAME IsaObjects.ShareNoCode COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cpu/share_no_code.sh
           $<TARGET_OBJECTS:moraine_avx2> $<TARGET_OBJECTS:moraine_avx512> COMMAND_EXPAND_LISTS)
elseif(TARGET moraine_neon)
  add_test(NAME IsaObjects.ShareNoCode COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cpu/share_no_code.sh
           $<TARGET_OBJECTS:moraine_neon> COMMAND_EXPAND_LISTS)
endif()
moraine_tests(tiers tiers moraine_tiers moraine_cpu)
moraine_tests(experts experts moraine_experts)
moraine_tests(engine engine moraine_engine)
moraine_tests(text text text_support)
moraine_tests(hub hub moraine_hub)
moraine_tests(app app moraine_app text_support)
add_subdirectory(cuda)
