# Compiles cpu/simd/ for one instruction set, in the namespace `isa`. Further arguments are compiler flags.
# Always optimised: an inline function left out of line could replace the portable copy (tests/cpu checks this).
function(moraine_isa isa)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cpu/simd/*.cpp)
  add_library(moraine_${isa} OBJECT ${sources})
  target_compile_definitions(moraine_${isa} PRIVATE MORAINE_ISA=${isa})
  if(isa STREQUAL neon)
    set(baseline -march=armv8.2-a+dotprod)
  else()
    # GCC 12's own intrinsics trip its warnings about uninitialised values.
    set(baseline -mavx2 -mfma -mf16c $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  endif()
  target_compile_options(moraine_${isa} PRIVATE ${kernel_optimisation} -ffp-contract=fast ${baseline} ${ARGN})
  if(MORAINE_SANITIZE)
    # These checks keep the unrolled sums out of registers, which takes minutes to compile. Addresses are still checked.
    target_compile_options(moraine_${isa} PRIVATE -fno-sanitize=undefined)
  endif()
endfunction()
