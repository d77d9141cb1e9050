// The part of size_plan() that divides the GPUs' memory.
#include "engine/plan/prediction.h"
#include "engine/plan/scratch.h"
#include "engine/plan/sizing_terms.h"
#include "experts/vram/gpu_slots.h"
#include "experts/vram/slot_loans.h"

namespace moraine::sizing {
namespace {

using Kind = DensePiece::Kind;
using Partition = Plan::Partition;

// What every layer uses is counted on the primary GPU, and is scratch on the others.
bool is_in(const DensePiece& piece, const Partition& partition) {
  return piece.layer == DensePiece::kAllLayers ? partition.place == 0 : partition.layers.has(piece.layer);
}

uint64_t free_on(const Terms& terms, const Plan& plan, const Partition& partition) {
  return gpu_budget(terms.model, plan, partition.place).left();
}

// Fills the partition's own GPU with `room` bytes of experts, and for the last partition the secondary GPUs in turn,
// until every expert has a place. It assumes a pinned store for what is left.
void place_experts(const Terms& terms, Plan& plan, Partition& partition, uint64_t room) {
  const std::span<const ExpertLayer> layers = terms.model.layers_in(partition.layers);
  ExpertPlacement& experts = partition.experts;
  experts.slots = {share_slots(layers, room)};
  uint64_t held = plan.gpus[partition.place].experts = slot_bytes(layers, experts.slots.front());
  for (size_t place = plan.partitions.size(); partition.place == 0 && place < plan.gpus.size(); ++place) {
    const Machine::Gpu& gpu = plan.choice.gpus[place];
    const uint64_t free = minus(gpu.memory, secondary_scratch(plan, gpu));
    const bool is_used = gpu.fault.empty() && std::ssize(experts.slots) <= terms.appetite.secondaries;
    const uint64_t most = is_used ? terms.config.experts.vram.resolve(gpu.memory).value_or(free) : 0;
    std::vector<int> slots = share_slots(layers, most, experts.held(layers.size()));
    held += plan.gpus[place].experts = slot_bytes(layers, slots);
    if (plan.gpus[place].experts > 0) experts.slots.push_back(std::move(slots));
  }
  experts.host = held == bytes_of(layers) ? std::nullopt : std::optional(HostMode::kPinned);
}

uint64_t staging_for(const DensePiece& piece) {
  return piece.kind == Kind::kFeedForward || piece.kind == Kind::kMatrix ? piece.largest_matrix : 0;
}

void move_to_ram(const Terms& terms, Plan& plan, Partition& partition, size_t index) {
  const DensePiece& piece = terms.model.pieces[index];
  plan.pieces_in_ram[index] = true;
  plan.gpus[partition.place].dense -= piece.bytes;
  plan.host.dense += piece.bytes;
  const auto read = static_cast<double>(piece.uses * piece.bytes);
  HostWeights::Sizes& sizes = partition.host_weights;
  if (piece.kind == Kind::kFeedForward) {
    partition.dense.feed_forward_bytes += read;
    partition.dense.feed_forward_products += static_cast<double>(piece.uses * piece.products);
    sizes.feed_forwards += piece.uses;
  } else if (piece.kind != Kind::kLookup) {
    partition.dense.other_bytes += read;
  }
  sizes.staging_bytes = std::max(sizes.staging_bytes, staging_for(piece));
}

uint64_t ram_beside_experts(const Terms& terms, Plan plan) {
  for (Partition& partition : plan.partitions) partition.experts = {};
  return minus(host_budget(terms.model, plan).left(), terms.host_experts.value_or(0));
}

// Puts all of the partition's dense weights on its GPU, except an embedding table if its VRAM has any other use. A
// split model's is always in RAM, where the drafter can read it too.
void place_dense(const Terms& terms, Plan& plan, Partition& partition) {
  const std::span<const DensePiece> pieces = terms.model.pieces;
  Plan::Budget& gpu = plan.gpus[partition.place];
  for (const DensePiece& piece : pieces) {
    if (!is_in(piece, partition)) continue;
    gpu.dense += piece.bytes;
    if (piece.kind != Kind::kLookup) partition.dense.bytes += static_cast<double>(piece.uses * piece.bytes);
    partition.dense.products += static_cast<double>(piece.uses * piece.products);
  }
  const auto table = std::ranges::find(pieces, Kind::kLookup, &DensePiece::kind);
  if (table == pieces.end() || !is_in(*table, partition)) return;

  const uint64_t experts = terms.sizes_vram_experts() ? 0 : terms.model.expert_bytes();
  const uint64_t kv = terms.vram_kv ? 0 : plan.format.blocks_for(plan.kv.context) * plan.format.bytes();
  const bool is_wanted =
      experts + kv > free_on(terms, plan, partition) && !terms.machine.host.is_unified && !terms.appetite.keeps_lookup;
  if (plan.partitions.size() > 1 ||
      (is_wanted && ram_beside_experts(terms, plan) > table->bytes + headroom(plan.host.capacity))) {
    move_to_ram(terms, plan, partition, table - pieces.begin());
  }
}

// Moves pieces to RAM, in the order of their kinds, until the GPU has room for all that it has been given so far. The
// last may be far larger than was needed, so earlier ones stay after all if they then fit.
void shed_dense(const Terms& terms, Plan& plan, Partition& partition) {
  const std::span<const DensePiece> pieces = terms.model.pieces;
  const Plan::Budget& gpu = plan.gpus[partition.place];
  HostWeights::Sizes& sizes = partition.host_weights;
  const uint64_t others = gpu_budget(terms.model, plan, partition.place).used() - gpu.dense;
  const uint64_t most =
      terms.config.gpu.dense.resolve(gpu.capacity)
          .value_or(static_cast<uint64_t>(terms.appetite.dense_share * static_cast<double>(gpu.dense)));
  uint64_t dense = gpu.dense;
  uint64_t staging = 0;
  const auto fits = [&](uint64_t bytes) { return bytes <= most && others + bytes + staging <= gpu.capacity; };
  std::vector<size_t> shed;
  for (const Kind kind : {Kind::kLookup, Kind::kFeedForward, Kind::kMatrix, Kind::kOutput, Kind::kInPlace}) {
    for (size_t i = 0; i < pieces.size() && !fits(dense); ++i) {
      if (pieces[i].kind != kind || plan.pieces_in_ram[i] || !is_in(pieces[i], partition)) continue;
      shed.push_back(i);
      dense -= pieces[i].bytes;
      staging = std::max(staging, staging_for(pieces[i]));
    }
  }
  for (auto i = shed.rbegin(); i != shed.rend(); ++i) {
    if (pieces[*i].kind != Kind::kLookup && fits(dense + pieces[*i].bytes)) {
      dense += pieces[*i].bytes;
    } else {
      move_to_ram(terms, plan, partition, *i);
    }
  }
  if (others + gpu.dense + sizes.staging_bytes > gpu.capacity) sizes.staging_bytes = 0;
  sizes.cpu_rows = most_cpu_rows(terms.machine, plan, partition);
}

// The staging buffers for experts that cross PCIe, unless the GPUs will always hold them all. A decode step can fetch
// half of a token's experts into each, and a prompt needs room for no more than twice those that the mean layer lacks.
uint64_t piece_bytes_for(const Terms& terms, const Plan& plan, const Partition& partition) {
  const std::span<const ExpertLayer> layers = terms.model.layers_in(partition.layers);
  if (!terms.appetite.streams_experts || layers.empty()) return 0;
  const uint64_t free = free_on(terms, plan, partition);
  const uint64_t kv =
      minus(plan.format.blocks_for(plan.kv.context), partition.own_blocks) * partition.portion.block_bytes();
  uint64_t held = plan.gpus[partition.place].experts;
  if (!terms.sizes_vram_experts() && terms.layout.caches_experts) held += minus(free, terms.appetite.lends ? kv : 0);
  if (partition.place == 0) {
    for (const int place : plan.secondary_gpus()) held += plan.gpus[place].experts;
  }
  const uint64_t absent = minus(bytes_of(layers), held);
  if (absent == 0) return 0;

  const uint64_t expert = largest_expert(layers);
  const ModelShape& shape = terms.model.shape;
  const uint64_t most = std::min<uint64_t>(shape.experts, 4 + 2 * absent / layers.size() / expert);
  const uint64_t least = ceil_div(shape.experts_per_token, 2);
  return expert * std::min(std::max(terms.appetite.piece_bytes / expert, least), most);
}

bool may_lend(const Terms& terms, const Partition& partition) {
  return terms.appetite.lends && partition.portion.block_bytes() > 0 &&
         !terms.model.layers_in(partition.layers).empty();
}

// The most blocks of the VRAM tier that are of use, and whose index takes at most a quarter of the free RAM.
int64_t most_vram_blocks(const Terms& terms, const Plan& plan) {
  const uint64_t indexed = host_budget(terms.model, plan).left() / 4 / index_bytes(plan);
  return std::min(wanted_blocks(terms, plan), static_cast<int64_t>(indexed));
}

// How many blocks the partition could have in memory of its own, if they took all that is free.
int64_t room_for_blocks(const Terms& terms, const Plan& plan, const Partition& partition) {
  const uint64_t block = partition.portion.block_bytes();
  return block == 0 ? kMostBlocks
                    : partition.own_blocks + static_cast<int64_t>(free_on(terms, plan, partition) / block);
}

void set_vram_blocks(Plan& plan, int64_t blocks) {
  plan.kv.vram_blocks = static_cast<int>(std::min(blocks, kMostBlocks));
  for (Partition& partition : plan.partitions) partition.own_blocks = plan.kv.vram_blocks;
}

}  // namespace

void fill_gpus(const Terms& terms, Plan& plan, int64_t least_blocks) {
  const auto claim = [&](int tokens) {
    return std::min<int64_t>(plan.format.blocks_for(tokens), wanted_blocks(terms, plan));
  };
  const int64_t first = std::max({claim(terms.appetite.kv_before_dense), least_blocks, int64_t{plan.kv.vram_blocks}});
  set_vram_blocks(plan, terms.vram_kv ? plan.kv.vram_blocks : first);

  plan.experts_go_first = terms.appetite.dense_share < 1;
  for (Partition& partition : plan.partitions) {
    const std::optional<uint64_t> given = terms.config.experts.vram.resolve(plan.gpus[partition.place].capacity);
    if (may_lend(terms, partition)) partition.experts.loan_bytes = partition.portion.block_bytes();
    place_experts(terms, plan, partition, given.value_or(0));
    if (!terms.model.layers_in(partition.layers).empty() && !given) partition.experts.host = HostMode::kPinned;
    place_dense(terms, plan, partition);
    partition.experts.piece_bytes = piece_bytes_for(terms, plan, partition);
    shed_dense(terms, plan, partition);
    require_room(terms, plan, gpu_budget(terms.model, plan, partition.place), partition.place);
  }
  if (!terms.vram_kv && claim(terms.appetite.kv_before_cache) > first) {
    int64_t blocks = claim(terms.appetite.kv_before_cache);
    for (const Partition& partition : plan.partitions)
      blocks = std::min(blocks, room_for_blocks(terms, plan, partition));
    set_vram_blocks(plan, blocks);
  }
  if (!terms.layout.caches_experts) return;
  if (!terms.sizes_vram_experts()) {
    for (Partition& partition : plan.partitions) place_experts(terms, plan, partition, free_on(terms, plan, partition));
  }
  if (terms.vram_kv) return;

  // Where the cache may lend, every partition keeps room for the scratch of experts that miss.
  int64_t blocks = most_vram_blocks(terms, plan);
  for (Partition& partition : plan.partitions) {
    if (may_lend(terms, partition)) partition.experts.host = HostMode::kPinned;
    blocks = std::min(blocks, room_for_blocks(terms, plan, partition));
  }
  set_vram_blocks(plan, std::max<int64_t>(blocks, plan.kv.vram_blocks));
}

// Experts that all fit would need a copy in RAM only for this, which is worth it for one full context and no more.
void allow_loans(const Terms& terms, Plan& plan) {
  if (!terms.appetite.lends) return;
  const int least = plan.kv.vram_blocks - plan.kv.borrowed_blocks;
  set_vram_blocks(plan, least);
  int64_t blocks = most_vram_blocks(terms, plan);
  if (plan.experts_in_vram() == terms.model.expert_bytes()) {
    blocks = std::min<int64_t>(blocks, plan.format.blocks_for(plan.kv.context));
  }
  std::vector<int64_t> own;
  for (const Partition& partition : plan.partitions) {
    const ExpertPlacement& experts = partition.experts;
    own.push_back(room_for_blocks(terms, plan, partition));
    const int64_t loans = !may_lend(terms, partition)
                              ? 0
                              : count_loans(terms.model.layers_in(partition.layers), experts.slots.front(),
                                            experts.fixed, experts.loan_bytes);
    blocks = std::min(blocks, own.back() + loans);
  }

  set_vram_blocks(plan, std::max<int64_t>(blocks, least));
  plan.kv.borrowed_blocks = 0;
  for (size_t i = 0; i < own.size(); ++i) {
    Partition& partition = plan.partitions[i];
    partition.own_blocks = static_cast<int>(std::min<int64_t>(own[i], plan.kv.vram_blocks));
    partition.experts.loans = plan.kv.vram_blocks - partition.own_blocks;
    plan.kv.borrowed_blocks = std::max(plan.kv.borrowed_blocks, partition.experts.loans);
  }
}

}  // namespace moraine::sizing
