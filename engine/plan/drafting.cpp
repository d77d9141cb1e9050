#include "engine/plan/drafting.h"

#include "core/units.h"
#include "engine/plan/placement.h"
#include "engine/plan/prediction.h"
#include "engine/plan/scratch.h"
#include "engine/speculate/model_drafter.h"

namespace moraine {
namespace {

// A drafter's lanes (see ModelDrafter) shrink to fit these, first in their window and then in their number.
constexpr uint64_t kMostLaneBytes = 128 * kMiB, kMostBytesOfAllLanes = 256 * kMiB;
constexpr int kLongestWindow = 4096, kShortestWindow = 512;

// What an automatic drafter model must leave of the context. Lookup takes too little to be the cause of such a loss.
constexpr double kContextKept = 0.9;

DrafterSizes size_drafter(const ModelOutline& drafter, const Plan& plan) {
  const ModelShape& shape = drafter.shape;
  DrafterSizes sizes{.format = BlockFormat(shape.kv, plan.format.layout(0).type, BlockFormat::kDefaultTokens,
                                           shape.state, shape.kv_reads),
                     .window = kLongestWindow};
  const BlockFormat& format = sizes.format;
  const int context = plan.kv.context;
  // The first block, and a ring for the window, a step's rows and the drafts, wherever in a block the window starts.
  const auto blocks = [&] {
    const int ring = format.blocks_for(sizes.window + DrafterSizes::kRows + kMostDrafts) + 1;
    return std::max(KvSizes::kLeastPrimaryBlocks, std::min(1 + ring, format.blocks_for(context)));
  };
  const auto lane_bytes = [&] { return (blocks() + 2 * format.state_blocks(context)) * format.bytes(); };
  while (lane_bytes() > kMostLaneBytes && sizes.window > kShortestWindow) sizes.window /= 2;
  const auto lanes = static_cast<int>(
      std::clamp<uint64_t>(kMostBytesOfAllLanes / lane_bytes(), 1, std::min(plan.kv.slots, kMostDraftedSequences)));
  sizes.kv = {.vram_blocks = lanes * blocks(), .slots = lanes, .context = context, .rows = DrafterSizes::kRows};
  sizes.limits = limits_for(drafter, DrafterSizes::kRows, lanes, context);
  // An MTP block projects each stream as a row of its own.
  sizes.limits.rows = DrafterSizes::kRows * (shape.from_trunk.width > 0 ? std::max(shape.streams, 1) : 1);

  if (drafter.layers.empty()) return sizes;
  sizes.experts = {.host = plan.speculation.experts_on_host};
  if (!plan.has_gpu()) return sizes;
  std::vector<int>& slots = sizes.experts.slots.emplace_back();
  for (const ExpertLayer& layer : drafter.layers) slots.push_back(sizes.experts.host ? 0 : layer.shape.count);
  return sizes;
}

void predict_speculation(const ModelOutline& model, const Machine& machine, const Config& config, Plan& plan) {
  Plan::Speculation& speculation = plan.speculation;
  if (speculation.sizes) speculation.sizes->experts.paces = plan.partitions.back().experts.paces;
  speculation.costs = predict_round(model, machine, plan);
  const auto speed = [&](int drafts) { return speculation.costs.speed(drafts, Plan::Speculation::kUsualAcceptance); };
  speculation.drafts = config.speculation.tokens ? speculation.most_drafts : 0;
  for (int drafts = 1; drafts <= speculation.most_drafts && !config.speculation.tokens; ++drafts) {
    if (speed(drafts) > speed(speculation.drafts)) speculation.drafts = drafts;
  }
  speculation.decode = plan.predicted.decode * speed(speculation.drafts) / speed(0);
}

class Chooser {
 public:
  Chooser(const ModelOutline& model, const Machine& machine, const Config& config, const Plan& plain)
      : model_(model), machine_(machine), config_(config), plain_(plain) {}

  // The drafter's experts join the trunk's in VRAM only if all of both fit. Otherwise the CPU computes them.
  std::optional<Plan> with_model() {
    const DrafterKind kind = model_.drafter->shape.from_trunk.width > 0 ? DrafterKind::kMtp : DrafterKind::kModel;
    if (plain_.has_gpu() && plain_.experts_in_vram() == model_.expert_bytes() && !model_.drafter->layers.empty()) {
      if (auto plan = attempt(kind, std::nullopt); plan && plan->experts_in_vram() == model_.expert_bytes())
        return plan;
    }
    const bool has_room_for_copy = !plain_.host_mode() || is_copy(plain_.host_mode());
    return attempt(kind, has_room_for_copy && config_.experts.mode != "mmap" ? HostMode::kUnpinned : HostMode::kMmap);
  }

  std::optional<Plan> attempt(DrafterKind kind, std::optional<HostMode> experts) {
    try {
      Plan plan =
          place(model_, machine_, config_,
                {.drafter = kind,
                 .most_drafts = config_.speculation.tokens.value_or(kMostDrafts),
                 .experts_on_host = experts},
                config_.speculation.is_explicit() ? std::nullopt : std::optional(plain_.predicted.fastest_decode));
      predict_speculation(model_, machine_, config_, plan);
      return plan;
    } catch (const Error& error) {
      if (error.fault() != Fault::kDoesNotFit) throw;
      refusal_ = error.what();
      return std::nullopt;
    }
  }

  // Empty if the plan is worth having.
  std::string objection_to(const std::optional<Plan>& plan) const {
    if (!plan) return "it does not fit";
    if (plan->speculation.has_model() && plan->kv.context < kContextKept * plain_.kv.context)
      return "its memory would shorten the context";
    if (plan->predicted.overall < plain_.predicted.overall || plan->predicted.decode_kept < kDecodeKept)
      return "its memory is worth more to the model itself";
    const bool earns_nothing = plan->speculation.decode <= plain_.predicted.decode;
    if (plan->speculation.has_model() && plan->experts_on_disk > 0 && earns_nothing)
      return "each draft would read more experts from disk";
    return {};
  }

  const std::string& refusal() const { return refusal_; }

 private:
  const ModelOutline& model_;
  const Machine& machine_;
  const Config& config_;
  const Plan& plain_;
  std::string refusal_;
};

}  // namespace

Plan with_best_drafter(const ModelOutline& model, const Machine& machine, const Config& config, Plan plain) {
  const Config::Speculation& settings = config.speculation;
  if (settings.is_off()) return plain;
  Chooser chooser(model, machine, config, plain);
  const bool has_model = model.drafter && settings.may_use_model();
  std::optional<Plan> plan = has_model ? chooser.with_model() : chooser.attempt(DrafterKind::kLookup, std::nullopt);
  if (settings.is_explicit()) {
    if (!plan) throw DoesNotFit("with the drafter, " + chooser.refusal(), {"speculation.drafter=off"});
    return std::move(*plan);
  }

  std::vector<std::string> notes;
  std::string objection = chooser.objection_to(plan);
  if (has_model && !objection.empty()) {
    notes.push_back(fmt::format("the MTP block is not used, as {}: speculation.drafter=mtp insists on it", objection));
    plan = chooser.attempt(DrafterKind::kLookup, std::nullopt);
    objection = chooser.objection_to(plan);
  }
  if (!objection.empty()) notes.push_back(fmt::format("speculation is off, as {}", objection));
  Plan chosen = objection.empty() ? std::move(plan).value() : std::move(plain);
  chosen.notes = std::move(notes);
  return chosen;
}

void settle_drafter(const ModelOutline& model, Plan& plan) {
  if (!plan.speculation.has_model()) return;
  const ModelOutline& drafter = *model.drafter;
  const DrafterSizes& sizes = plan.speculation.sizes.emplace(size_drafter(drafter, plan));
  const RoutedExperts::Scratch scratch =
      RoutedExperts::scratch(RoutedExperts::sums_of(drafter.layers), sizes.experts, sizes.limits, plan.threads);
  const uint64_t experts = is_copy(sizes.experts.host) ? ExpertCopy::bytes_for(drafter.layers) : drafter.expert_bytes();
  plan.host.drafter = ModelDrafter::host_bytes(drafter.shape, sizes) + scratch.host +
                      header_bytes(drafter.shape.vocabulary) + (sizes.experts.host ? experts : 0);
  const uint64_t on_device = drafter.dense_bytes + ModelDrafter::device_bytes(drafter.shape, sizes) +
                             scratch.first_gpu + (sizes.experts.host ? 0 : experts);
  if (plan.has_gpu()) {
    plan.gpus.front().drafter = on_device;
  } else {
    plan.host.drafter += on_device;
  }
}

std::string describe_speculation(const Plan& plan) {
  const Plan::Speculation& speculation = plan.speculation;
  if (speculation.drafter == DrafterKind::kOff) return "off";
  const char* source = speculation.drafter == DrafterKind::kLookup ? "looked up in the text so far"
                       : speculation.drafter == DrafterKind::kMtp  ? "from the MTP block"
                                                                   : "from the small model";
  const std::string text = fmt::format(
      "up to {} a round, {}; where {}{:.0f}% are accepted, ", format_count(speculation.most_drafts, "token"), source,
      speculation.has_model() ? "" : "a reply repeats that text and ", 100 * Plan::Speculation::kUsualAcceptance);
  if (speculation.drafts == 0) return text + "they are not expected to pay";
  return text + fmt::format("drafting {} gives about {} tokens a second, {:.2f} times as many", speculation.drafts,
                            format_speed(speculation.decode), speculation.decode / plan.predicted.decode);
}

}  // namespace moraine
