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

RoutedExperts::Scratch expert_scratch(const ModelOutline& model, const Plan& plan) {
  return RoutedExperts::scratch(model.layers, plan.experts, plan.limits, plan.threads);
}

bool may_share_attention(const Plan& plan) { return plan.device && plan.format.shareable_bytes() > 0; }

// The CUDA graphs that are recorded when first needed. Steps that verify drafts have one for each number of sequences
// and of drafts, and those in which the CPU attends have one for each number of drafts.
uint64_t late_graph_bytes(const ModelOutline& model, const Plan& plan) {
  if (plan.choice.kind != DeviceKind::kCuda) return 0;
  int graphs = may_share_attention(plan) ? 1 + plan.speculation.most_drafts : 0;
  for (int sequences = 1; sequences <= std::min(plan.kv.slots, kMostDraftedSequences); ++sequences) {
    graphs += std::min(plan.speculation.most_drafts, kMostVerifiedRows / sequences - 1);
  }
  return cuda::kGraphLayerBytes * model.shape.layers * graphs;
}

// Enough to parse any body of the greatest size, and to prepare dozens of agents' requests at once.
uint64_t ample_request_bytes(const Plan& plan) { return std::min(128 * kMiB + kKiB * plan.kv.context, kGiB); }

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
  const uint64_t experts =
      plan.experts.host == HostMode::kPinned ? ExpertCopy::bytes_for(model.layers, plan.experts.fixed) : 0;
  return experts + plan.kv.host_blocks * plan.format.bytes();
}

uint64_t device_scratch(const ModelOutline& model, const Plan& plan) {
  const uint64_t bytes =
      StepRunner::device_bytes(model.shape, plan.limits, {plan.kv.slots, plan.speculation.most_drafts}) +
      plan.kv.device_scratch(plan.format) + expert_scratch(model, plan).first_gpu;
  if (!plan.device) return bytes + cpu::workspace_bytes(plan.workspace_limits(), plan.threads);
  const Machine::Gpu& gpu = plan.choice.gpus.front();
  return bytes + gpu.workspace_bytes(plan.workspace_limits()) + late_graph_bytes(model, plan) +
         (may_share_attention(plan) ? HostAttention::device_bytes(plan.format, plan.limits) : 0) + gpu.driver_reserve +
         cuda::page_table_vram(plan.pin_allowance);
}

uint64_t further_scratch(const ModelOutline& model, const Plan& plan, const Machine::Gpu& gpu) {
  const ExpertPlacement two_gpus{.slots = {{}, {}}};
  return RoutedExperts::scratch(model.layers, two_gpus, plan.limits, plan.threads).further_gpu +
         gpu.workspace_bytes(plan.limits) + gpu.driver_reserve + cuda::page_table_vram(plan.pin_allowance);
}

ClientRoom client_room(const Plan& plan) {
  const uint64_t ram = plan.host.capacity;
  const uint64_t one_full_context = 16 * kMiB + uint64_t{384} * plan.kv.context;
  const uint64_t affordable = std::max({ram / 64, std::min(one_full_context, ram / 8), 8 * kMiB});
  const uint64_t requests = std::min(ample_request_bytes(plan), affordable) + plan.spare_for_requests;

  constexpr uint64_t kConnectionBytes = 48 * kKiB;  // a thread's stack, and a request's headers
  constexpr uint64_t kArenaBytes = 8 * kMiB;        // the ends of malloc's arenas, which it does not give back
  const uint64_t connections = std::clamp<uint64_t>(ram / 64 / kConnectionBytes, 64, 1024);
  return {.request_bytes = requests,
          .connections = static_cast<int>(connections),
          .bytes = requests + connections * kConnectionBytes + kArenaBytes + Constrainer::kSharedBytes};
}

void give_spare_ram_to_requests(Plan& plan) {
  const uint64_t wanted = ample_request_bytes(plan) - client_room(plan).request_bytes;
  const uint64_t bytes = std::min(wanted, plan.host.left() / 4 * 3);
  plan.spare_for_requests += bytes;
  plan.host.scratch += bytes;
}

uint64_t header_bytes(const ModelOutline& model) { return kBytesPerWord * model.shape.vocabulary; }

uint64_t host_scratch(const ModelOutline& model, const Plan& plan) {
  uint64_t bytes = kProgramBytes + kThreadBytes * plan.threads + header_bytes(model) + Uploader::kStagingBytes +
                   StepRunner::host_bytes(model.shape, plan.limits) + plan.kv.host_scratch(plan.format);
  bytes += client_room(plan).bytes;
  if (may_share_attention(plan)) bytes += HostAttention::host_bytes(plan.format, plan.limits, plan.threads);
  if (plan.speculation.drafter == DrafterKind::kLookup)
    bytes += LookupDrafter::host_bytes(plan.kv.slots, plan.kv.context);
  if (plan.choice.kind == DeviceKind::kCuda) {
    bytes += cuda::kHostBytes + cuda::kFurtherHostBytes * plan.further_in_use().size() +
             cuda::page_table_ram(pinned_bytes(model, plan));
  }
  bytes += expert_scratch(model, plan).host + Recorder::host_bytes(static_cast<int>(model.layers.size()), plan.limits);
  // A cache whose budget is too small still needs somewhere to read into.
  bytes += plan.experts.host_cache_bytes - std::min(plan.experts.host_cache_bytes, plan.host.experts);
  if (is_copy(plan.experts.host)) {
    const uint64_t padded = ExpertCopy::bytes_for(model.layers, plan.experts.fixed);
    bytes += padded - std::min(padded, model.expert_bytes() - slot_bytes(model.layers, plan.experts.fixed));
  }
  return bytes;
}

}  // namespace moraine
