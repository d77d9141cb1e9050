#include "engine/plan/scratch.h"

#include <algorithm>

#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "cuda/footprint.h"
#include "engine/schedule/step_runner.h"
#include "engine/speculate/lookup_drafter.h"
#include "experts/routed_experts.h"
#include "experts/vram/gpu_slots.h"
#include "io/async/uploader.h"
#include "text/grammar/constraint.h"

namespace moraine {
namespace {

// Code, libraries and stacks, and the ends of buffers that huge pages round up.
constexpr uint64_t kProgramBytes = 32 * kMiB;
constexpr uint64_t kThreadBytes = 512 * kKiB;  // Panels and their sums, or attention, take up to 400 KiB of stack.
// For each token of the vocabulary: the header's strings, the tokenizer's tables and the sampler's candidates.
constexpr uint64_t kBytesPerWord = 384;
constexpr uint64_t kConnectionBytes = 48 * kKiB;  // a thread's stack, and a request's headers
constexpr uint64_t kArenaBytes = 8 * kMiB;        // the ends of malloc's arenas, which it does not give back

RoutedExperts::Scratch expert_scratch(const Plan& plan, const Plan::Partition& partition) {
  return RoutedExperts::scratch(partition.expert_sums, partition.experts, plan.limits, plan.threads);
}

bool may_share_attention(const Plan& plan, const Plan::Partition& partition) {
  return plan.has_gpu() && partition.format.shareable_bytes() > 0;
}

// The CUDA graphs that are recorded when first needed. Steps that verify drafts have one for each number of sequences
// and of drafts, and those in which the CPU attends have one for each number of drafts. Experts that all fit until the
// KV cache borrows their slots have every graph twice.
uint64_t late_graph_bytes(const Plan& plan, const Plan::Partition& partition) {
  if (plan.choice.kind != DeviceKind::kCuda) return 0;
  int graphs = may_share_attention(plan, partition) ? 1 + plan.speculation.most_drafts : 0;
  for (int sequences = 1; sequences <= std::min(plan.kv.slots, kMostDraftedSequences); ++sequences) {
    graphs += std::min(plan.speculation.most_drafts, kMostVerifiedRows / sequences - 1);
  }
  if (partition.experts.loan_bytes > 0) graphs += graphs + std::min(plan.kv.slots, 8) + plan.kv.slots / 8;
  return cuda::kGraphLayerBytes * partition.layers.layers() * graphs;
}

// The dense weights that a split model has more than once. See DenseMemory.
uint64_t shared_weight_bytes(const ModelOutline& model) {
  const auto found = std::ranges::find(model.pieces, DensePiece::kAllLayers, &DensePiece::layer);
  return found == model.pieces.end() ? 0 : found->bytes;
}

uint64_t tied_copy_bytes(const ModelOutline& model, const Plan& plan) {
  if (plan.partitions.size() == 1) return 0;
  const auto tied = std::ranges::find_if(model.pieces, &DensePiece::is_tied);
  return tied == model.pieces.end() || plan.pieces_in_ram[tied - model.pieces.begin()] ? 0 : tied->bytes;
}

uint64_t partition_host_scratch(const ModelOutline& model, const Plan& plan, const Plan::Partition& partition) {
  const ExpertPlacement& experts = partition.experts;
  uint64_t bytes =
      expert_scratch(plan, partition).host + HostWeights::host_bytes(model.shape, partition.host_weights, plan.threads);
  if (may_share_attention(plan, partition))
    bytes += HostAttention::host_bytes(partition.format, plan.limits, plan.threads);
  if (partition.place > 0) bytes += plan.kv.view_host_scratch(plan.format) + Recorder::host_bytes(0, {});
  if (!is_copy(experts.host)) return bytes;
  const std::span<const ExpertLayer> layers = model.layers_in(partition.layers);
  const uint64_t padded = ExpertCopy::bytes_for(layers, experts.fixed);
  return bytes + padded - std::min(padded, bytes_of(layers) - slot_bytes(layers, experts.fixed));
}

// Enough to parse any body of the greatest size, and to prepare dozens of agents' requests at once.
uint64_t ample_request_bytes(const Plan& plan) { return std::min(128 * kMiB + kKiB * plan.kv.context, kGiB); }

int planned_connections(uint64_t ram) {
  return static_cast<int>(std::clamp<uint64_t>(ram / 64 / kConnectionBytes, 64, 1024));
}

}  // namespace

OpLimits limits_for(const ModelOutline& model, int chunk, int sequences, int context, int pass) {
  const ModelShape& shape = model.shape;
  return {
      .rows = std::max(std::min(chunk, context), sequences),
      .sequences = sequences,
      .context = context,
      .input_cols = shape.longest_row,
      .width = shape.width,
      .heads = shape.heads,
      .head_size = shape.head_size,
      .vocabulary = shape.vocabulary,
      .experts = model.layers.empty() ? 0 : shape.experts,
      .experts_per_token = shape.experts_per_token,
      .expert_hidden = shape.expert_hidden,
      .head_inputs = shape.head_inputs,
      .indexer_keys = shape.selecting.ratio == 0 ? 0 : ceil_div(context, shape.selecting.ratio) * shape.selecting.lists,
      .indexer_count = shape.selecting.count,
      .indexer_heads = shape.selecting.heads,
      .pass_rows = pass == 0 ? 0 : std::max(std::min(pass, context), sequences)};
}

uint64_t pinned_bytes(const ModelOutline& model, const Plan& plan) {
  if (!plan.pins()) return 0;
  uint64_t bytes = plan.kv.host_blocks * plan.format.bytes() + plan.host.dense + tied_copy_bytes(model, plan);
  for (const Plan::Partition& partition : plan.partitions) {
    if (partition.experts.host != HostMode::kPinned) continue;
    bytes += ExpertCopy::bytes_for(model.layers_in(partition.layers), partition.experts.fixed);
  }
  return bytes;
}

uint64_t device_scratch(const ModelOutline& model, const Plan& plan, const Plan::Partition& partition) {
  const int drafts = plan.speculation.most_drafts;
  uint64_t bytes = plan.kv.device_scratch(plan.format, partition.portion) + expert_scratch(plan, partition).first_gpu +
                   partition.host_weights.staging_bytes;
  if (partition.place == 0) {
    bytes += StepRunner::device_bytes(model.shape, plan.limits, {plan.kv.slots, drafts});
  } else {
    bytes += PartitionRunner::device_bytes(model.shape, plan.limits, drafts > 0) + shared_weight_bytes(model);
  }
  if (!plan.has_gpu()) return bytes + cpu::workspace_bytes(plan.workspace_limits(), plan.threads);

  const Machine::Gpu& gpu = plan.choice.gpus[partition.place];
  if (may_share_attention(plan, partition)) bytes += HostAttention::device_bytes(plan.format, plan.limits);
  return bytes + gpu.workspace_bytes(partition.place == 0 ? plan.workspace_limits() : plan.limits) +
         late_graph_bytes(plan, partition) + gpu.driver_reserve + cuda::page_table_vram(plan.pin_allowance);
}

uint64_t secondary_scratch(const Plan& plan, const Machine::Gpu& gpu) {
  const ExpertPlacement two_gpus{.slots = {{}, {}}};
  return RoutedExperts::scratch(plan.partitions.back().expert_sums, two_gpus, plan.limits, plan.threads).further_gpu +
         gpu.workspace_bytes(plan.limits) + gpu.driver_reserve + cuda::page_table_vram(plan.pin_allowance);
}

Plan::Budget gpu_budget(const ModelOutline& model, const Plan& plan, int place) {
  Plan::Budget budget = plan.gpus[place];
  if (place >= std::ssize(plan.partitions)) {
    budget.scratch = budget.experts > 0 ? secondary_scratch(plan, plan.choice.gpus[place]) : 0;
    return budget;
  }
  const Plan::Partition& partition = plan.partitions[plan.partitions.size() - 1 - place];
  budget.kv = partition.own_blocks * partition.portion.block_bytes();
  budget.scratch = device_scratch(model, plan, partition);
  return budget;
}

Plan::Budget host_budget(const ModelOutline& model, const Plan& plan) {
  Plan::Budget budget = plan.host;
  budget.kv = plan.kv.host_blocks * plan.format.bytes();
  budget.scratch = host_scratch(model, plan) + (plan.has_gpu() ? 0 : device_scratch(model, plan, plan.partitions[0]));
  return budget;
}

ClientRoom least_client_room(uint64_t ram) {
  return {std::clamp(ram / 64, 8 * kMiB, 128 * kMiB), planned_connections(ram)};
}

uint64_t process_bytes(uint64_t ram, int threads, DeviceKind device) {
  return kProgramBytes + kThreadBytes * threads + Uploader::kStagingBytes + kArenaBytes +
         planned_connections(ram) * kConnectionBytes + (device == DeviceKind::kCuda ? cuda::kHostBytes : 0);
}

uint64_t footprint_on(const Machine::Gpu& gpu, uint64_t used, DeviceKind device) {
  return used - std::min(used, gpu.driver_reserve) + (device == DeviceKind::kCuda ? cuda::kBackendBytes : 0);
}

Fit fit_of(const Plan& plan) {
  Fit fit{.footprint = {plan.host.used() - process_bytes(plan.host.capacity, plan.threads, plan.choice.kind)},
          .speed = plan.predicted.decode,
          .context = plan.kv.context,
          .has_dense_in_ram = plan.dense_in_ram() > 0,
          .has_experts_on_disk = plan.experts_on_disk > 0};
  for (const int place : plan.gpus_in_use()) {
    fit.footprint.gpus[plan.choice.number(place)] =
        footprint_on(plan.choice.gpus[place], plan.gpus[place].used(), plan.choice.kind);
  }
  return fit;
}

ClientRoom client_room(const Plan& plan) {
  const uint64_t ram = plan.host.capacity;
  const uint64_t one_full_context = 16 * kMiB + uint64_t{384} * plan.kv.context;
  const uint64_t affordable = std::max({ram / 64, std::min(one_full_context, ram / 8), 8 * kMiB});
  const uint64_t requests = std::min(ample_request_bytes(plan), affordable) + plan.spare_for_requests;
  return {.request_bytes = requests, .connections = planned_connections(ram)};
}

void give_spare_ram_to_requests(Plan& plan) {
  const uint64_t wanted = ample_request_bytes(plan) - client_room(plan).request_bytes;
  const uint64_t bytes = std::min(wanted, plan.host.left() / 4 * 3);
  plan.spare_for_requests += bytes;
  plan.host.scratch += bytes;
}

uint64_t header_bytes(int vocabulary) { return kBytesPerWord * vocabulary; }

uint64_t host_scratch(const ModelOutline& model, const Plan& plan) {
  KvSizes kv = plan.kv;
  kv.disk_blocks = std::max(kv.disk_blocks, plan.index_allowance);
  uint64_t bytes =
      process_bytes(plan.host.capacity, plan.threads, plan.choice.kind) + header_bytes(model.shape.vocabulary) +
      StepRunner::host_bytes(model.shape, plan.limits, plan.partitions.size()) + kv.host_scratch(plan.format) +
      client_room(plan).request_bytes + Constrainer::kSharedBytes + tied_copy_bytes(model, plan) +
      Recorder::host_bytes(static_cast<int>(model.layers.size()), plan.limits);
  if (plan.speculation.drafter == DrafterKind::kLookup)
    bytes += LookupDrafter::host_bytes(plan.kv.slots, plan.kv.context);
  if (plan.choice.kind == DeviceKind::kCuda) {
    bytes +=
        cuda::kFurtherHostBytes * (plan.gpus_in_use().size() - 1) + cuda::page_table_ram(pinned_bytes(model, plan));
  }
  uint64_t caches = 0;
  for (const Plan::Partition& partition : plan.partitions) {
    bytes += partition_host_scratch(model, plan, partition);
    caches += partition.experts.host_cache.bytes;
  }
  // A cache whose budget is too small still needs somewhere to read into.
  return bytes + caches - std::min(caches, plan.host.experts);
}

}  // namespace moraine
