// Kernels::prepare: quantises activations to int8 operands.

#include "cpu/simd/entry.h"
#include "cpu/simd/span.h"

namespace moraine::cpu::MORAINE_ISA {
namespace {

constexpr int kRun = OperandSpan::kRun;

// Fills run `run` of a span from 32 values.
MORAINE_INLINE void quantise_run(const float* x, int zero, int parts, OperandSpan& span, int run) {
  Floats8 values[4];
  Floats8 peak{};
  for (int i = 0; i < 4; ++i) {
    values[i] = read<Floats8>(x + 8 * i);
    peak = larger8(peak, Floats8(Ints8(values[i]) & INT32_MAX));
  }
  const float scale = largest_of(peak) / 127;
  const float inverse = scale > 1e-30F ? 1 / scale : 0;
  const Words8 codes = round_to_bytes(values, inverse);
  write(span.codes + kRun * run, codes);

  const auto eights = sums_of_eight(codes);
  const auto low = static_cast<int>(eights[0] + eights[1]);
  const auto high = static_cast<int>(eights[2] + eights[3]);
  span.scales[run] = scale;
  const int sums[2] = {parts == 1 ? low + high : low, high};
  for (int part = 0; part < 2; ++part) {
    if (zero == 0) {
      span.sums[part][run] = static_cast<float>(sums[part]);
    } else {
      span.biases[part][run] = -zero * sums[part];
    }
  }
}

void quantise(DType type, const float* x, int begin, int end, int cols, OperandSpan* spans) {
  const BlockFormat& format = block_format(type);
  static constexpr float kZeros[kRun] = {};
  const int padded_end = end == cols ? round_up(cols, OperandSpan::kValues) : end;
  for (int at = begin; at < padded_end; at += kRun) {
    quantise_run(at < end ? x + (at - begin) : kZeros, format.zero, format.parts, spans[at / OperandSpan::kValues],
                 at % OperandSpan::kValues / kRun);
  }
  arrange(type, spans, ceil_div(cols, OperandSpan::kValues), begin / kRun, padded_end / kRun);
}

}  // namespace

void prepare(DType type, const float* x, int begin, int end, int cols, std::byte* operand) {
  if (is_quantised(type)) {
    quantise(type, x, begin, end, cols, reinterpret_cast<OperandSpan*>(operand));
  } else {
    __builtin_memcpy(operand + sizeof(float) * begin, x, sizeof(float) * (end - begin));
  }
}

}  // namespace moraine::cpu::MORAINE_ISA
