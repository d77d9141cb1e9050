#include "engine/models/layers/latent_expansion.h"

#include <algorithm>

#include "tiers/kv_view.h"

namespace moraine {
namespace {

constexpr int kKeyMultiple = 64;  // a run has a multiple of so many keys
constexpr int kFewestRows = 32;   // for the launches that expanding adds
constexpr double kLeastGain = 1.25;

// The room starts with a block table, which has an entry for each run.
size_t table_bytes(const Segment& segment) {
  return round_up<size_t>(sizeof(std::byte*) * ceil_div(segment.first_position + segment.count, kKeyMultiple), 256);
}

}  // namespace

// A run is one block. It has no keys if the room is too small.
KvLayout LatentExpansion::layout_for(const Segment& segment, Rows room) const {
  const int size = heads_.plain + heads_.rotary;
  const size_t bytes = sizeof(float) * room.size();
  const size_t keys =
      (bytes - std::min(bytes, table_bytes(segment))) / (sizeof(uint16_t) * heads_.count * (size + heads_.value));
  return {.block_tokens =
              static_cast<int>(std::min<size_t>(keys, ops::ExpandLatents::kMostKeys)) / kKeyMultiple * kKeyMultiple,
          .kv_heads = heads_.count,
          .head_size = size,
          .narrow_values = heads_.value < size ? heads_.value : 0};
}

// Costs are one head's multiply-adds. Absorbing a query and its result takes as many as expanding a key.
bool LatentExpansion::pays(const Segment& segment, Rows room) const {
  const KvLayout layout = layout_for(segment, room);
  const bool has_kernel =
      layout.head_size <= Attention::kMaxBiasedHeadSize && heads_.value <= layout.head_size && heads_.rotary % 8 == 0;
  if (!has_kernel || layout.block_tokens == 0 || segment.count < kFewestRows) return false;
  const double rows = segment.count;
  const double pairs = rows * (segment.first_position + rows / 2);
  const double conversion = 1.0 * heads_.rank * (heads_.plain + heads_.value);
  const double absorbed = rows * conversion + pairs * (2 * heads_.rank + heads_.rotary);
  const double expanded = (segment.first_position + rows) * conversion + pairs * (layout.head_size + heads_.value);
  return kLeastGain * expanded < absorbed;
}

void LatentExpansion::attend(const Step& step, int cache, Attention attention, Rows room) const {
  const Segment segment = step.batch.segments.front();
  attention.layout = layout_for(segment, room);
  const int keys = attention.layout.block_tokens;
  auto** table = reinterpret_cast<std::byte**>(room.data);
  std::byte* block = reinterpret_cast<std::byte*>(room.data) + table_bytes(segment);

  step.kv.read(step.batch, cache, [&](const Batch& batch, const KvLayout& latents, const KvRun& run, bool) {
    const int end = std::min(run.end, segment.first_position + segment.count);
    for (int begin = run.begin, next = 0; begin < end; begin = next) {
      next = std::min(end, (begin / keys + 1) * keys);
      step.backend.run(ops::ExpandLatents{.from = latents,
                                          .table = run.table,
                                          .slot = segment.slot,
                                          .begin = begin,
                                          .end = next,
                                          .to_latent = *to_latent_,
                                          .from_latent = *from_latent_,
                                          .to = attention.layout,
                                          .block = block,
                                          .entry = table + begin / keys});
      step.backend.run(ops::Attend{batch, attention, {{table, 0}, begin, next}, /*merge=*/begin > 0});
    }
  });
}

}  // namespace moraine
