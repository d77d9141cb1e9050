#include "engine/plan/overall_speed.h"

#include "engine/plan/placement.h"
#include "engine/plan/prediction.h"
#include "engine/plan/sizing.h"

namespace moraine {
namespace {

constexpr int kLikelyContext = 32768;  // where none is stated

// Exponents: a plan gives up about so much of its decode speed to improve the figure by a factor of e.
constexpr double kPromptWeight = 0.05, kSequencesWeight = 0.007, kStoredWeight = 0.002;
constexpr double kContextWeight = 0.01;
// Of decode at the likely context, and at the full one. A mean of speeds hardly shows a cliff at its last depth.
constexpr double kLikelyDepthWeight = 0.03, kFullDepthWeight = 0.02;
// So each halving of the RAM that is left to the rest of the machine must earn a tenth.
constexpr double kHeadroomWeight = 0.15, kLeastSpared = 1e-3;

// What a plan gives up for that which the speed model cannot see, since it depends on the text or on other programs.
constexpr double kLookupWorth = 1.02, kDrafterModelWorth = 1.03;
constexpr double kPinnedWorth = 1.01;   // with real routing, the expert cache then follows the text sooner
constexpr double kStreamsWorth = 1.01;  // a prompt that follows a long text may find the cache lent out
constexpr double kVramKvWorth = 1.01;   // without any, a plan fails where the driver pins nothing
constexpr double kLoansWorth = 1.005;   // several long sequences then stay in VRAM together
constexpr double kVramWorth = 1.03;     // for all of the model: the CPU hides one sequence's misses, and not several's

// A GPU's arithmetic is priced at a cautious share of its peak. A pass that only just hides PCIe behind that would
// leave a faster GPU waiting, so plans are compared on one that comes near its peak.
double first_token_seconds(const PlanInputs& in, Plan plan, int context) {
  constexpr int kShortPrompt = 512;
  constexpr double kShortPromptShare = 0.15;
  for (Machine::Gpu& gpu : plan.choice.gpus) gpu.flops.value *= 3;
  return std::pow(predict_first_token(in.model, in.machine, plan, context), 1 - kShortPromptShare) *
         std::pow(predict_first_token(in.model, in.machine, plan, std::min(context, kShortPrompt)), kShortPromptShare);
}

// Of the weights that steps read, and of a full context's KV.
double share_in_vram(const ModelOutline& model, const Plan& plan, int context) {
  if (!plan.has_gpu()) return 0;
  const int blocks = plan.format.blocks_for(context);
  uint64_t held = model.dense_bytes - std::min(model.dense_bytes, plan.dense_in_ram()) + plan.experts_in_vram();
  for (const Plan::Partition& partition : plan.partitions)
    held += std::min(partition.own_blocks, blocks) * partition.portion.block_bytes();
  return static_cast<double>(held) /
         static_cast<double>(model.dense_bytes + model.expert_bytes() + blocks * plan.format.bytes());
}

double unpriced_worth(const ModelOutline& model, const Plan& plan, int context) {
  double worth = std::pow(kVramWorth, share_in_vram(model, plan, context));
  if (plan.speculation.drafter != DrafterKind::kOff)
    worth *= plan.speculation.has_model() ? kDrafterModelWorth : kLookupWorth;
  if (plan.host_mode().value_or(HostMode::kPinned) == HostMode::kPinned) worth *= kPinnedWorth;
  if (plan.holds_everything() || plan.kv.borrowed_blocks > 0) worth *= kLoansWorth;
  if (plan.kv.device_blocks() > 0) worth *= kVramKvWorth;
  if (!plan.has_gpu() || !plan.host_mode() || plan.streams_experts()) worth *= kStreamsWorth;
  return worth;
}

// The prompts that need not be computed again: the blocks in memory, times those in any tier. VRAM counts for one
// context at most, so that no further card is taken only for this.
double stored_prompts(const Plan& plan, int context) {
  const double in_memory = std::min(plan.kv.device_blocks(), plan.format.blocks_for(context)) + plan.kv.host_blocks;
  return in_memory * (in_memory + plan.kv.disk_blocks);
}

struct LikelyDecode {
  double mean = 0;
  double deepest = 0;  // at the likely context
};

LikelyDecode likely_decode(const PlanInputs& in, const Plan& plan) {
  const auto depths = likely_depths(in.model, in.config);
  double sum = 0, weights = 0, speed = 0;
  for (size_t i = 0; i < depths.size(); ++i) {
    const double weight = in.config.model.context ? static_cast<double>(depths.size() - i) : 1;
    speed = predict_decode_at(in.model, in.machine, plan, depths[i]);
    sum += weight * speed;
    weights += weight;
  }
  return {sum / weights, speed};
}

}  // namespace

int likely_context(const ModelOutline& model, const Config& config) {
  return config.model.context.value_or(std::min(planned_context(model, config), kLikelyContext));
}

std::array<int, 5> likely_depths(const ModelOutline& model, const Config& config) {
  const int last = likely_context(model, config);
  const int first = std::min(kShortLength, last);
  std::array<int, 5> depths{};
  for (size_t i = 0; i < depths.size(); ++i) {
    const double share = static_cast<double>(i) / (depths.size() - 1);
    const double depth = config.model.context ? share * last : first * std::pow(1.0 * last / first, share);
    depths[i] = std::max(first, static_cast<int>(std::lround(depth)));
  }
  return depths;
}

double mean_decode(const PlanInputs& in, const Plan& plan) { return likely_decode(in, plan).mean; }

double spared_headroom(const Plan& plan) {
  const uint64_t reclaimable =
      plan.host.left() + plan.spare_for_requests + (plan.host_mode() == HostMode::kMmap ? plan.host.experts : 0);
  return std::min(1.0, static_cast<double>(reclaimable) / static_cast<double>(headroom(plan.host.capacity)));
}

Merit merit_of(const PlanInputs& in, const Plan& plan) {
  const int context = planned_context(in.model, in.config);
  const auto [mean, deepest] = likely_decode(in, plan);
  const double full =
      context == likely_context(in.model, in.config) ? deepest : predict_decode_at(in.model, in.machine, plan, context);
  const double decode = mean * std::pow(deepest / mean, kLikelyDepthWeight) * std::pow(full / mean, kFullDepthWeight) *
                        std::pow(1.0 * plan.kv.context / context, kContextWeight) *
                        std::pow(std::max(spared_headroom(plan), kLeastSpared), kHeadroomWeight);
  return {decode, decode * std::pow(mean * first_token_seconds(in, plan, context), -kPromptWeight) *
                      std::pow(std::min(plan.kv.slots, kDefaultParallel), kSequencesWeight) *
                      std::pow(stored_prompts(plan, context), kStoredWeight) * unpriced_worth(in.model, plan, context)};
}

}  // namespace moraine
