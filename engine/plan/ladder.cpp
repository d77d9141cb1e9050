#include "engine/plan/ladder.h"

#include <cmath>

#include "engine/plan/placement.h"

namespace moraine {
namespace {

// Tokens in a prefill chunk. A longer chunk reads each weight, and each staged key, for more tokens. A shorter one
// takes less scratch, and keeps other requests waiting less.
constexpr int kCpuChunk = 1024, kDeviceChunk = 2048, kStreamedChunk = 4096;
// Tokens in a pass. Experts that are not in VRAM cross PCIe once a pass, which takes as long as a GPU does to compute
// ten or twenty thousand tokens. Without a GPU, reading them from disk takes as long as a few thousand.
constexpr int kStreamedPass = 32768, kDiskPass = 8192;
// Until a pass has most of its length, the chunk gets no longer than this.
constexpr int kChunkOfPass = 1024;
// In tokens: room for a few short conversations at once.
constexpr int kKvTokens = 2048;
// A staging buffer of this size keeps the fastest PCIe link busy for longer than a layer's attention takes.
constexpr double kLargestPiece = kGiB;

// `first`, doubled every so many rungs.
double doubled(double first, int rung, double every) { return first * std::exp2(rung / every); }

int whole_rows(double rows, int most) {
  const int unit = rows < 512 ? kShortestChunk : 2 * kShortestChunk;
  return static_cast<int>(std::min<double>(rows, most)) / unit * unit;
}

}  // namespace

Ladder Ladder::suiting(const Plan& lean) {
  return {lean, lean.has_gpu() ? lean.host_mode().has_value() : lean.experts_on_disk > 0, lean.dense_in_ram() > 0};
}

Ladder Ladder::longest(const ModelOutline& model, const Plan& lean) { return {lean, !model.layers.empty(), true}; }

Ladder::Ladder(const Plan& lean, bool moves_experts, bool moves_dense) {
  const bool is_streamed = lean.choice.kind == DeviceKind::kCuda && (moves_experts || moves_dense);
  chunk_ = is_streamed ? kStreamedChunk : lean.has_gpu() ? kDeviceChunk : kCpuChunk;
  pass_ = !moves_experts ? 0 : lean.has_gpu() ? kStreamedPass : kDiskPass;
}

Appetite Ladder::at(int rung, int halvings, Appetite appetite) const {
  constexpr int kFirstWithPass = 4, kFirstWithLongChunk = 14;
  if (rung == 0) return appetite;
  const double rows = doubled(kShortestChunk, rung, 2);
  const double pass = doubled(kShortestChunk, rung, 1.5);
  const bool has_pass = pass_ > 0 && rung >= kFirstWithPass;
  const double beside_pass = doubled(kChunkOfPass, std::max(rung - kFirstWithLongChunk, 0), 2);
  appetite.chunk = whole_rows(has_pass ? std::min(rows, beside_pass) : rows, chunk_);
  appetite.pass = has_pass ? whole_rows(pass, pass_) : 0;
  appetite.piece_bytes = static_cast<uint64_t>(kLargestPiece * std::min(pass / kStreamedPass, 1.0)) >> halvings;
  if (appetite.kv_follows_chunk)
    appetite.kv_before_dense = std::max(appetite.kv_before_dense, std::min(kKvTokens, static_cast<int>(4 * rows)));
  return appetite;
}

}  // namespace moraine
