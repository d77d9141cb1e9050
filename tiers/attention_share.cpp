#include "tiers/attention_share.h"

#include <algorithm>

#include "core/ops/batch.h"

namespace moraine {
namespace {

// A sample sums over all layers, so it is steady enough to be followed quickly.
constexpr double kGain = 0.25;

}  // namespace

AttentionShare::AttentionShare(const AttentionPaces& paces) : handoff_(paces.handoff) {
  for (int rows = 1; rows <= kMostDrafts + 1; ++rows) {
    by_rows_.push_back({Estimate(paces.vram), Estimate(paces.link), Estimate(rows * paces.cpu)});
  }
}

double AttentionShare::gpu_seconds(const Load& load) const {
  const Costs& costs = by_rows_.at(load.rows - 1);
  return load.vram_blocks * costs.vram.value + (load.host_blocks - load.cpu_blocks) * costs.link.value;
}

double AttentionShare::seconds(const Load& load) const {
  if (load.cpu_blocks == 0) return gpu_seconds(load);
  return handoff_ + std::max(gpu_seconds(load), load.cpu_blocks * by_rows_.at(load.rows - 1).cpu.value);
}

int AttentionShare::choose(Load load, int most) const {
  const Costs& costs = by_rows_.at(load.rows - 1);
  load.cpu_blocks = 0;
  const double alone = seconds(load);
  load.cpu_blocks = static_cast<int>(std::min<double>(most, std::round(alone / (costs.link.value + costs.cpu.value))));
  return seconds(load) < alone ? load.cpu_blocks : 0;
}

// One timing cannot give both of the GPU's costs. It updates the one that probably dominates, and takes the other as
// known. The sum is then right for the present split, which is what balancing needs.
void AttentionShare::observe(const Load& load, double gpu_seconds, double cpu_seconds) {
  Costs& costs = by_rows_.at(load.rows - 1);
  if (load.cpu_blocks > 0) costs.cpu.observe(cpu_seconds / load.cpu_blocks, kGain);
  if (gpu_seconds <= 0) return;
  const int linked = load.host_blocks - load.cpu_blocks;
  const double in_vram = load.vram_blocks * costs.vram.value;
  const double over_link = linked * costs.link.value;
  const double least = gpu_seconds / 4;
  if (over_link > in_vram) {
    costs.link.observe(std::max(gpu_seconds - in_vram, least) / linked, kGain);
  } else if (load.vram_blocks > 0) {
    costs.vram.observe(std::max(gpu_seconds - over_link, least) / load.vram_blocks, kGain);
  }
}

void AttentionShare::relax() {
  for (Costs& costs : by_rows_) {
    for (Estimate* estimate : {&costs.vram, &costs.link, &costs.cpu}) estimate->relax();
  }
}

}  // namespace moraine
