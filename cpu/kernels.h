#pragma once

#include <string_view>
#include <vector>

#include "core/ops/activation.h"
#include "core/ops/kv_layout.h"
#include "core/tensor.h"

// The CPU's inner loops, as a table of function pointers for each instruction set. Kernels are single-threaded and keep
// no state, so any thread may call them; cpu/ops/ shares an op's work among a Team.
//
// An *operand* is one token's activations, prepared for weights of one type. For quantised weights it is usually int8,
// much as llama.cpp's Q8 activations are, in *spans* of 256 values, each of which is eight *runs* of 32. "Tiles" in
// kTokensForTiles and has_tiles are AMX's tile registers.
namespace moraine::cpu {

// One span of an int8 operand; an operand for a float type is plain floats. Each run has its own scale, whatever the
// weights' block length.
struct alignas(64) OperandSpan {
  static constexpr int kValues = 256, kRun = 32, kRuns = kValues / kRun;
  int8_t codes[kValues];  // value = scale * code; zero past the end of the row
  float scales[kRuns];
  // Indexed [0][run], or [half][run] for a format with two scales in a run.
  union {
    float sums[2][kRuns];      // of the codes, if the format has offsets
    int32_t biases[2][kRuns];  // otherwise: -Format::kZero times the sum of the codes
  };
};

// An operand's spans are followed by this much room for each, where a format's mat-vec keeps the values in an order of
// its own. See RowSum.
constexpr size_t kArrangedSpanBytes = 384;
// For AMX, that room is followed by this much for each span: the values once more, as bf16.
constexpr size_t kRoundedSpanBytes = OperandSpan::kValues * sizeof(uint16_t);

// A matrix product: out[t * stride + r] = weights row r . operands[t]
struct Product {
  static constexpr int kRowMultiple = 32;

  Matrix weights;
  const std::byte* const* operands = nullptr;  // aligned to 64 bytes
  int tokens = 0;
  float* out = nullptr;  // may be overwritten up to the next multiple of kRowMultiple rows
  int stride = 0;
  // The weights that this thread reads next, if known. Prefetching runs on into them.
  const std::byte* next = nullptr;
};

// The running softmax of one query. A key's weight is 2^(score - top), with the score in bits and `top` a whole number.
// Raising `top` therefore scales the sums exactly, and they do not depend on when it was raised.
struct Softmax {
  static constexpr float kNoKey = -3e38F;  // finite, so that subtracting it from a masked score gives no NaN
  static constexpr float kBitsPerNat = 1.44269504F;

  float top = kNoKey;
  float sum = 0;  // of the weights
};

// One unit of flash attention: queries of one sequence that share a KV head, against the keys [begin, end). A query
// adds its keys one after another, so its bits depend neither on the tile's other queries nor on where tiles end.
struct AttentionTile {
  static constexpr int kMaxQueries = 64;
  static constexpr int kChunkKeys = 32;

  int count = 0;
  const float* queries[kMaxQueries] = {};
  int positions[kMaxQueries] = {};   // the last key that each query sees
  int first_keys[kMaxQueries] = {};  // the first key that each query sees
  float scale = 1;
  KvLayout layout;
  int kv_head = 0;
  std::byte* const* blocks = nullptr;  // the sequence's row of the block table
  const int32_t* listed = nullptr;     // for sparse attention: key i of the tile is key listed[i] of the sequence
  int begin = 0;
  int end = 0;  // no key outside [begin, end) is read
  // Both hold what earlier keys have left, and take in the tile's.
  float* out = nullptr;                   // [count][value size]: the weighted values, not yet divided by the weights
  Softmax* softmax = nullptr;             // [count]
  int extent = 0;                         // of `biases`, or 0 if there are none
  const float* biases[kMaxQueries] = {};  // see Attention::distance_bias
  // For a latent layout with no list: a promise that these queries' keys are only ever cut into tiles at multiples of
  // kChunkKeys. A kernel may then round each such chunk as a whole.
  bool has_whole_chunks = false;
};

// One token's step of a DeltaRule, for one head. q and k are already scaled.
struct DeltaStep {
  float* state = nullptr;  // [key_size][value_size]
  const float* q = nullptr;
  const float* k = nullptr;
  const float* v = nullptr;
  float* out = nullptr;
  int key_size = 0;
  int value_size = 0;
  float decay = 0;
  float strength = 0;
  const float* key_decays = nullptr;  // if given, [key_size]: a decay for each row of the state, and `decay` is 1
  bool corrects = true;               // if not, v is written whatever the state holds for k, as in Mamba-2
};

// AMX takes as long for one token as for 32, and draws level with VNNI at about ten.
constexpr int kTokensForTiles = 12;

// The single-threaded inner loops for one instruction set.
struct Kernels {
  std::string_view isa;
  bool quantises;  // if not, every operand is floats
  // Writes values [begin, end) of an operand of `cols` values from x[0, end - begin). `begin` is a multiple of 32, and
  // so is `end` unless it is `cols`. Threads may prepare different parts of one operand.
  void (*prepare)(DType type, const float* x, int begin, int end, int cols, std::byte* operand);
  void (*multiply)(const Product& product);
  // gate = activation(gate, up), where a null `up` counts as ones.
  void (*activate)(float* gate, const float* up, int count, Activation activation);
  void (*attend)(const AttentionTile& tile);
  void (*delta_step)(const DeltaStep& step);
  // For measuring bandwidth: reads every cache line as fast as it can, and returns the sum of each one's first word.
  uint32_t (*stream)(const std::byte* memory, size_t bytes);
  // Whether quantised weights times kTokensForTiles or more go to AMX. Both sides are then rounded to bf16, in place of
  // the activations to int8.
  bool has_tiles = false;
  // With tiles, a token's product depends on how many others there are. This product never uses them.
  void (*multiply_without_tiles)(const Product& product) = nullptr;
};

// The kernel tables that this processor can run, slowest first.
std::vector<const Kernels*> supported_kernels();

// `isa` is a value of cpu.isa. Throws Fault::kDoesNotFit if the processor lacks it.
const Kernels& select_kernels(std::string_view isa);

}  // namespace moraine::cpu
