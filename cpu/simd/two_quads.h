#pragma once

// Eight lanes in two 128-bit registers, with the operators of a compiler's vector, for neon_isa.h. GCC keeps a vector
// that is wider than the registers in memory, and shuffles it a lane at a time.
namespace moraine::cpu::MORAINE_ISA {

template <class Half, class Lane>
struct TwoQuads {
  Half low;
  Half high;

  TwoQuads() = default;
  MORAINE_INLINE TwoQuads(Half first, Half second) : low(first), high(second) {}
  MORAINE_INLINE TwoQuads(Lane a, Lane b, Lane c, Lane d, Lane e, Lane f, Lane g, Lane h)
      : low{a, b, c, d}, high{e, f, g, h} {}
  // Keeps the bits, as a cast between vectors does.
  template <class OtherHalf, class OtherLane>
  MORAINE_INLINE explicit TwoQuads(TwoQuads<OtherHalf, OtherLane> other)
      : low(Half(other.low)), high(Half(other.high)) {}

  MORAINE_INLINE Lane operator[](int lane) const { return lane < 4 ? low[lane % 4] : high[lane % 4]; }
  MORAINE_INLINE TwoQuads operator-() const { return {-low, -high}; }
  MORAINE_INLINE TwoQuads operator~() const { return {~low, ~high}; }
  MORAINE_INLINE void operator+=(TwoQuads other) { *this = *this + other; }

#define MORAINE_OPERATOR(op)                                                                                   \
  MORAINE_INLINE TwoQuads operator op(TwoQuads other) const { return {low op other.low, high op other.high}; } \
  MORAINE_INLINE TwoQuads operator op(Lane other) const { return {low op other, high op other}; }
  MORAINE_OPERATOR(+)
  MORAINE_OPERATOR(-)
  MORAINE_OPERATOR(*)
  MORAINE_OPERATOR(&)
  MORAINE_OPERATOR(|)
  MORAINE_OPERATOR(^)
  MORAINE_OPERATOR(<<)
  MORAINE_OPERATOR(>>)
#undef MORAINE_OPERATOR
};

template <int k0, int k1, int k2, int k3, int k4, int k5, int k6, int k7, class Half, class Lane>
MORAINE_INLINE TwoQuads<Half, Lane> permute(TwoQuads<Half, Lane> v) {
  return {__builtin_shufflevector(v.low, v.high, k0, k1, k2, k3),
          __builtin_shufflevector(v.low, v.high, k4, k5, k6, k7)};
}

}  // namespace moraine::cpu::MORAINE_ISA
