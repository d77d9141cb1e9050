#include "engine/plan/appetites.h"

#include <cmath>

#include "core/units.h"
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
constexpr int kDefaultParallel = 8;
// In tokens: room for a few short conversations at once.
constexpr int kKvTokens = 2048;
// A staging buffer of this size keeps the fastest PCIe link busy for longer than a layer's attention takes.
constexpr uint64_t kLargestPiece = kGiB;

// `first`, doubled every so many rungs.
double doubled(double first, int rung, int every) { return first * std::exp2(static_cast<double>(rung) / every); }

int whole_rows(double rows, int most) {
  const int unit = rows < 512 ? kShortestChunk : 2 * kShortestChunk;
  return static_cast<int>(std::min<double>(rows, most)) / unit * unit;
}

}  // namespace

Steps Steps::shorter() const { return {whole_rows(0.875 * chunk, chunk), whole_rows(0.875 * pass, pass)}; }

Appetite Ladder::lowest(const Config& config, const Steps& least) {
  return {.chunk = std::max(kShortestChunk, least.chunk),
          .pass = least.pass,
          .sequences = config.server.parallel.value_or(1)};
}

// Each slot's recurrent or windowed state is allocated whether or not a sequence runs there, so together the slots get
// at most an eighth of what the dense weights leave.
Ladder::Ladder(const PlanInputs& in, const Plan& lean, bool lends, const Steps& least)
    : config_(in.config), least_(least) {
  const ModelShape& shape = in.model.shape;
  const bool moves_experts = lean.has_gpu() ? lends || lean.host_mode().has_value() : lean.experts_on_disk > 0;
  const bool is_streamed = lean.choice.kind == DeviceKind::kCuda && (moves_experts || lean.dense_in_ram() > 0);
  uint64_t room = lean.has_gpu() ? 0 : lean.host.capacity - lean.host.dense;
  for (const Plan::Partition& partition : lean.partitions) {
    if (lean.has_gpu()) room += lean.gpus[partition.place].capacity - lean.gpus[partition.place].dense;
  }
  const uint64_t state = lean.format.state().bytes(kLongestContext);
  top_ = {.chunk = is_streamed      ? kStreamedChunk
                   : lean.has_gpu() ? kDeviceChunk
                                    : kCpuChunk,
          .pass = !moves_experts   ? 0
                  : lean.has_gpu() ? kStreamedPass
                                   : kDiskPass,
          .sequences = static_cast<int>(std::clamp<uint64_t>(room / 8 / (state + 1), 1, kDefaultParallel)),
          .kv_tokens = kKvTokens,
          .piece_bytes = lean.has_gpu() ? std::min(kLargestPiece, lean.gpus.front().capacity / 32) : 0,
          .most_pinned_kv = UINT64_MAX};
  const double row = sizeof(float) * (shape.scratch_width + 3.0 * shape.residual_width());
  sequences_per_row_ = row / static_cast<double>(state + sizeof(float) * shape.vocabulary);
}

Appetite Ladder::at(int rung) const {
  constexpr int kFirstWithPass = 16, kLastWithCappedKv = 16, kFirstWithLongChunk = 56;
  if (rung == 0) return lowest(config_, least_);
  const double rows = doubled(kShortestChunk, rung, 8);
  const double pass = doubled(kShortestChunk, rung, 6);
  const bool has_pass = top_.pass > 0 && rung >= kFirstWithPass;
  const double chunk =
      has_pass ? std::min(rows, doubled(kChunkOfPass, std::max(rung - kFirstWithLongChunk, 0), 8)) : rows;
  const int sequences =
      rung == kTop ? top_.sequences : static_cast<int>(std::min(1 + rows * sequences_per_row_, 1.0 * top_.sequences));
  const double piece = static_cast<double>(top_.piece_bytes) * std::min(pass / kStreamedPass, 1.0);
  return {
      .chunk = std::max(whole_rows(chunk, top_.chunk), least_.chunk),
      .pass = std::max(has_pass ? whole_rows(pass, top_.pass) : 0, least_.pass),
      .sequences = config_.server.parallel.value_or(sequences),
      .kv_tokens = std::min(top_.kv_tokens, static_cast<int64_t>(4 * rows)),
      .piece_bytes = static_cast<uint64_t>(piece),
      .most_pinned_kv = rung > kLastWithCappedKv ? top_.most_pinned_kv : static_cast<uint64_t>(doubled(kGiB, rung, 2))};
}

}  // namespace moraine
