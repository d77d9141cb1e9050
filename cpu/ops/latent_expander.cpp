#include "cpu/ops/latent_expander.h"

#include <algorithm>
#include <array>

#include "core/carver.h"
#include "cpu/address.h"

namespace moraine::cpu {
namespace {

constexpr int kKeys = 64;  // taken at a time
constexpr int kMostOutputs = 2 * Attention::kMaxBiasedHeadSize;

struct Buffers {
  Buffers(std::byte* memory, int size)
      : carver(memory),
        stride(round_up(size, 16)),
        weights(carver.take<float>(size_t{kMostOutputs} * size)),
        latents(carver.take<float>(size_t{kKeys} * stride)),
        products(carver.take<float>(size_t{kKeys} * kMostOutputs)) {}

  Carver carver;
  int stride;      // of `latents`
  float* weights;  // of one head: [plain + value size][rank]
  float* latents;
  float* products;
};

void decode_head(float* weights, const ops::ExpandLatents& op, int head) {
  const int rank = op.from.latent_values;
  const int plain = op.to_latent.cols;
  std::array<float, Attention::kMaxBiasedHeadSize> row{};
  for (int i = 0; i < rank; ++i) {
    decode(op.to_latent.type, op.to_latent.data + (head * rank + i) * op.to_latent.row_bytes(), plain, row.data());
    for (int j = 0; j < plain; ++j) weights[j * rank + i] = row[j];
  }
  const int values = op.to.value_size();
  decode(op.from_latent.type, op.from_latent.data + head * values * op.from_latent.row_bytes(), int64_t{values} * rank,
         weights + plain * rank);
}

}  // namespace

size_t LatentExpander::workspace_bytes(const OpLimits& limits) {
  return Buffers(nullptr, limits.head_size).carver.used();
}

void LatentExpander::run(const ops::ExpandLatents& op) {
  const Buffers buffers(memory_.get(), op.from.head_size);
  const int rank = op.from.latent_values;
  const int plain = op.to_latent.cols;
  const Matrix weights{reinterpret_cast<std::byte*>(buffers.weights), DType::kF32, plain + op.to.value_size(), rank};
  std::array<const std::byte*, kKeys> operands{};
  for (int i = 0; i < kKeys; ++i) operands[i] = reinterpret_cast<std::byte*>(buffers.latents + i * buffers.stride);

  for (int head = 0; head < op.to.kv_heads; ++head) {
    decode_head(buffers.weights, op, head);
    for (int first = op.begin; first < op.end; first += kKeys) {
      const int count = std::min(kKeys, op.end - first);
      for (int i = 0; i < count; ++i) {
        std::byte* block = untagged(op.table.block(op.slot, (first + i) / op.from.block_tokens));
        op.from.read(block, 0, first + i, buffers.latents + i * buffers.stride);
      }
      kernels_.multiply({weights, operands.data(), count, buffers.products, kMostOutputs});
      for (int i = 0; i < count; ++i) {
        float* products = buffers.products + i * kMostOutputs;
        op.to.write(op.block, op.to.kv_heads + head, first + i, products + plain);
        std::copy_n(buffers.latents + i * buffers.stride + rank, op.from.head_size - rank, products + plain);
        op.to.write(op.block, head, first + i, products);
      }
    }
  }
  *op.entry = op.block;
}

}  // namespace moraine::cpu
