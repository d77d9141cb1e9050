#pragma once

#include "cpu/kernels.h"

// The functions that the files of this folder define for each other, and that table.cpp puts into a Kernels.
namespace moraine::cpu::MORAINE_ISA {

void prepare(DType type, const float* x, int begin, int end, int cols, std::byte* operand);
void attend(const AttentionTile& tile);
// attend() for a tile that has whole chunks.
void attend_in_shorts(const AttentionTile& tile);

// For block formats: writes the mat-vec's own copy of the runs [begin, end), which follows the operand's `count` spans.
void arrange(DType type, OperandSpan* spans, int count, int begin, int end);
// The product of a block format with up to kMostMatVecTokens tokens (decode), and with any number (prefill).
constexpr int kMostMatVecTokens = 4;
void multiply_few(const Product& product);
void multiply_panels(const Product& product);
// For AMX, which only AVX-512 has: prepare() with a bf16 copy besides, and the product that reads that.
void prepare_for_tiles(DType type, const float* x, int begin, int end, int cols, std::byte* operand);
void multiply_tiles(const Product& product);
// The product of a float format with any number of tokens.
void multiply_floats(const Product& product);

}  // namespace moraine::cpu::MORAINE_ISA
