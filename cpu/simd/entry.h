#pragma once

#include "cpu/kernels.h"

// What the files of this folder offer each other; see Kernels.
namespace moraine::cpu::MORAINE_ISA {

void prepare(DType type, const float* x, int begin, int end, int cols, std::byte* operand);
void attend(const AttentionTile& tile);

// For block formats: what multiply_one() needs of the runs [begin, end) besides the `count` spans, which it follows.
void arrange(DType type, OperandSpan* spans, int count, int begin, int end);
// Their product for one token, and for many.
void multiply_one(const Product& product, int token);
void multiply_panels(const Product& product);
// For AMX, which only AVX-512 has: prepare() with a bf16 copy besides, and the product that reads that.
void prepare_for_tiles(DType type, const float* x, int begin, int end, int cols, std::byte* operand);
void multiply_tiles(const Product& product);
// For float formats.
void multiply_floats(const Product& product);

}  // namespace moraine::cpu::MORAINE_ISA
