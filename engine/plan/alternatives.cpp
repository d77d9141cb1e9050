#include "engine/plan/alternatives.h"

#include <fmt/ranges.h>

#include "core/units.h"
#include "engine/plan/drafting.h"
#include "engine/plan/overall_speed.h"
#include "engine/plan/placement.h"
#include "engine/plan/prediction.h"
#include "engine/plan/remedies.h"
#include "engine/plan/sizing.h"
#include "io/config/config_file.h"

namespace moraine {
namespace {

class Alternatives {
 public:
  Alternatives(Plan& plan, const ModelOutline& model, const Machine& machine, const Config& config)
      : plan_(plan), model_(model), machine_(machine), config_(config) {}

  void cpu_alone() {
    if (plan_.dense_in_ram() == 0) return;
    if (const double decode = decode_with("gpu.devices=none"); decode > kWorthTelling * plan_.predicted.decode) {
      plan_.warn("the CPU alone would decode faster: at {} tok/s with --set gpu.devices=none", format_speed(decode));
    }
  }

  // A slower card that has few layers or none, for the sake of shorter texts, could keep a long one's KV out of RAM.
  void other_split() {
    const int context = plan_.kv.context;
    const bool spills = plan_.primary_tokens() < context;
    if (!spills || config_.gpu.layers || plan_.gpus.size() < 2) return;
    const double own = decode_at(plan_, context);
    double best = kWorthTelling * own;
    std::string advice;
    int tries = 4;  // Each is a whole search.
    for (const Layout& layout : list_layouts({model_, machine_, config_}, plan_.format, plan_.speculation)) {
      if (layout.skeleton.partitions.size() != std::min(plan_.partitions.size() + 1, plan_.gpus.size())) continue;
      if (tries-- == 0) break;
      const std::vector<std::string> settings = settings_for(layout.skeleton);
      const std::optional<Plan> split = plan_with(settings);
      const double deep = split ? decode_at(*split, context) : 0;
      if (!split || deep <= best) continue;
      best = deep;
      advice = fmt::format(
          "with --set '{}', decode is {} tok/s at {} tokens instead of {}, and {} near the start instead of {}{}",
          fmt::join(settings, "' --set '"), format_speed(deep), context, format_speed(own),
          format_speed(split->predicted.decode), format_speed(plan_.predicted.decode), describe_wait(*split));
    }
    if (!advice.empty()) plan_.warn("the longest texts would be faster with another split: {}", advice);
  }

  // An automatic disk tier takes at most half of the free space, so a long context can still push experts out of
  // memory.
  void crowding() {
    if (!config_.model.context || !is_automatic(config_.kv.disk)) return;
    if (plan_.holds_everything() || plan_.kv.disk_blocks >= plan_.format.blocks_for(plan_.kv.context)) return;
    const std::string setting = disk_setting_for(plan_.kv.context, plan_.format);
    const double decode = decode_with(setting);
    if (decode < kWorthTelling * plan_.predicted.decode) return;
    plan_.warn(
        "the KV cache for model.context takes memory from the experts: with --set {}, short sequences decode at {} "
        "tok/s instead of {}",
        setting, format_speed(decode), format_speed(plan_.predicted.decode));
  }

  // KV for long texts may have taken the weights' memory, or spread them over slower cards.
  void short_texts() {
    const bool may_have = plan_.dense_in_ram() > 0 || plan_.partitions.size() > 1 ||
                          plan_.host_mode().value_or(HostMode::kPinned) != HostMode::kPinned ||
                          (plan_.has_gpu() && plan_.host_mode() && plan_.kv.borrowed_blocks == 0);
    if (!may_have || likely_context(model_, config_) <= kShortContext) return;
    const std::string setting = fmt::format("model.context={}", kShortContext);
    const double decode = decode_with(setting);
    if (decode < kWorthNoting * plan_.predicted.decode) return;
    plan_.note(
        "the plan is made for texts of up to {} tokens: with --set {}, short ones decode at {} tok/s instead of {}",
        likely_context(model_, config_), setting, format_speed(decode), format_speed(plan_.predicted.decode));
  }

  void kv_type() {
    const int depth = std::min(likely_context(model_, config_), plan_.kv.context);
    if (config_.kv.type == "q8_0" || plan_.primary_tokens() >= depth) return;
    const std::optional<Plan> plan = plan_with({"kv.type=q8_0"});
    if (!plan || plan->kv.context < depth) return;
    const double own = decode_at(plan_, depth), other = decode_at(*plan, depth);
    if (other < kWorthTelling * own) return;
    plan_.note("with --set kv.type=q8_0, at some cost in accuracy, decode at {} tokens is {} tok/s instead of {}",
               depth, format_speed(other), format_speed(own));
  }

  // Weights that are held to the sizes of the plan that was passed over leave scratch the room that it had there.
  void long_prompts() {
    if (!plan_.passed_over) return;
    const Plan::Budget& other = *plan_.passed_over;
    const bool is_dense = other.dense < plan_.gpus.front().dense;
    const std::string setting = fmt::format("{}={}MiB", is_dense ? "gpu.dense" : "experts.vram",
                                            ceil_div(is_dense ? other.dense : other.experts, kMiB));
    const std::optional<Plan> plan = plan_with({setting});
    if (!plan || plan->kv.context < plan_.kv.context || least_decode_share(*plan) < 0.5) return;
    const double gain = plan_.predicted.first_token_seconds / plan->predicted.first_token_seconds;
    if (gain < kWorthTelling) return;
    plan_.note("the plan is made for decode: with --set {}, a prompt of {} tokens is read {:.1f} times as fast, but {}",
               setting, plan_.predicted.long_prompt, gain, describe_losses(*plan));
  }

  void sequences() {
    if (config_.server.parallel || plan_.kv.slots >= kDefaultParallel) return;
    const std::string setting = fmt::format("server.parallel={}", kDefaultParallel);
    const std::optional<Plan> plan = plan_with({setting});
    plan_.note("it runs {} at once, and further requests wait: with --set {}, {}",
               format_count(plan_.kv.slots, "sequence"), setting, plan ? describe_losses(*plan) : "it does not fit");
  }

 private:
  static constexpr double kWorthTelling = 1.25, kWorthNoting = 1.05;
  static constexpr int kShortContext = 4096;

  // None if the model does not fit with those settings.
  std::optional<Plan> plan_with(const std::vector<std::string>& settings) const {
    try {
      const Config changed = with_settings(config_, settings);
      return with_best_drafter(model_, machine_, changed, place(model_, machine_, changed));
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  double decode_at(const Plan& plan, int64_t depth) const { return predict_decode_at(model_, machine_, plan, depth); }

  // Of this plan's speed, at the depth where the other has the least.
  double least_decode_share(const Plan& other) const {
    double share = other.predicted.decode / plan_.predicted.decode;
    for (const Plan::Speeds::AtDepth& depth : plan_.predicted.depths) {
      if (depth.tokens <= other.kv.context) share = std::min(share, decode_at(other, depth.tokens) / depth.decode);
    }
    return share;
  }

  std::string describe_losses(const Plan& other) const {
    const double lost = 100 * (1 - least_decode_share(other));
    std::string text = lost < 1 ? "decode loses under 1%" : fmt::format("decode is up to {:.0f}% slower", lost);
    if (other.kv.context < plan_.kv.context)
      return text + fmt::format(", and the context is {} tokens", other.kv.context);
    return text + describe_wait(other);
  }

  std::string describe_wait(const Plan& other) const {
    const double waited = other.predicted.first_token_seconds / plan_.predicted.first_token_seconds;
    return waited < kWorthNoting ? "" : fmt::format(", and a long prompt takes {:.1f} times as long", waited);
  }

  double decode_with(const std::string& setting) const {
    const std::optional<Plan> plan = plan_with({setting});
    return plan ? plan->predicted.decode : 0;
  }

  // Those that ask for a plan's order of the cards and its split of the layers.
  std::vector<std::string> settings_for(const Plan& split) const {
    std::vector<int> layers(split.choice.gpus.size()), ordinals;
    for (const Plan::Partition& partition : split.partitions) {
      layers[partition.place] = partition.layers.end.layer - partition.layers.first.layer;
    }
    for (const Machine::Gpu& gpu : split.choice.gpus) {
      if (gpu.fault.empty()) ordinals.push_back(gpu.ordinal);
    }
    layers.resize(ordinals.size());  // Faulty cards come last.
    std::vector<std::string> settings = {fmt::format("gpu.layers=[{}]", fmt::join(layers, ","))};
    if (!config_.gpu.devices)
      settings.insert(settings.begin(), fmt::format("gpu.devices=[{}]", fmt::join(ordinals, ",")));
    return settings;
  }

  Plan& plan_;
  const ModelOutline& model_;
  const Machine& machine_;
  const Config& config_;
};

}  // namespace

void offer_alternatives(Plan& plan, const ModelOutline& model, const Machine& machine, const Config& config) {
  Alternatives alternatives(plan, model, machine, config);
  alternatives.cpu_alone();
  alternatives.other_split();
  alternatives.crowding();
  alternatives.short_texts();
  alternatives.kv_type();
  alternatives.long_prompts();
  alternatives.sequences();
}

}  // namespace moraine
