#include "engine/plan/notes.h"

#include <fmt/ranges.h>

#include "core/units.h"
#include "engine/plan/drafting.h"
#include "engine/plan/overall_speed.h"
#include "engine/plan/placement.h"
#include "engine/plan/prediction.h"
#include "engine/plan/remedies.h"
#include "io/config/config_file.h"

namespace moraine {
namespace {

class Annotator {
 public:
  Annotator(Plan& plan, const ModelOutline& model, const Machine& machine, const Config& config)
      : plan_(plan), model_(model), machine_(machine), config_(config) {}

  void processors() {
    const auto& gpus = plan_.choice.gpus;
    if (gpus.empty() && !config_.gpu.devices) note("no NVIDIA GPU was found: running on the CPU");
    if (gpus.empty() && (is_on(config_.experts.vram) || is_on(config_.kv.vram))) {
      warn("experts.vram and kv.vram have no effect without a GPU");
    }
    if (gpus.empty() && (config_.gpu.layers || is_on(config_.gpu.dense))) {
      warn("gpu.layers and gpu.dense have no effect without a GPU");
    }
    for (size_t i = 1; i < gpus.size(); ++i) {
      if (!gpus[i].fault.empty()) {
        warn("GPU {} is not used: {}", gpus[i].ordinal, gpus[i].fault);
      } else if (i >= plan_.partitions.size() && plan_.gpus[i].experts == 0) {
        note("{} is not used: {}", plan_.choice.label(static_cast<int>(i)),
             plan_.holds_everything() ? "the others hold everything" : "most texts are faster without it");
      }
    }
    if (plan_.choice.kind == DeviceKind::kCuda && !machine_.host.is_unified &&
        config_.gpu.memory.resolve(0) > plan_.gpus.front().capacity) {
      warn("gpu.memory allows {}, but the GPU has only {} free", format_bytes(config_.gpu.memory.bytes),
           format_bytes(plan_.gpus.front().capacity));
    }
    if (plan_.choice.kind == DeviceKind::kEmulated &&
        plan_.gpus.front().used() > plan_.host.left() + plan_.spare_for_requests) {
      warn("an emulated device's memory is RAM too, and its {} do not fit beside the rest: lower gpu.memory",
           format_bytes(plan_.gpus.front().used()));
    }
    for (const Machine::Gpu& gpu : gpus) {
      const bool is_guessed = plan_.choice.kind == DeviceKind::kCuda && gpu.bandwidth.source == Rate::Source::kAssumed;
      if (!is_guessed || gpu.name.empty()) continue;
      warn("{} is no card that Moraine knows, so its rates are assumed: a machine file can give its bandwidth",
           quote(gpu.name));
      break;
    }
    if (plan_.threads > machine_.host.cores) {
      warn("cpu.threads is {}, but this process has {} physical cores, and more threads than that are seldom faster",
           plan_.threads, machine_.host.cores);
    }
  }

  void dense_weights() {
    if (plan_.dense_in_ram() == 0) return;
    const bool is_sized = is_on(config_.kv.vram) || is_on(config_.experts.vram);
    warn("{} of the {} of dense weights stay in RAM, {}, and every token reads them from there",
         format_bytes(plan_.host.dense), format_bytes(model_.dense_bytes),
         config_.gpu.dense.kind != Size::Kind::kAuto ? "beyond gpu.dense"
         : is_sized                                  ? "since VRAM has no room for them beside the sizes that you set"
                                                     : "since VRAM has no room for them");
    if (const double decode = decode_with("gpu.devices=none"); decode > kWorthTelling * plan_.predicted.decode) {
      warn("the CPU alone would decode faster: at {} tok/s with --set gpu.devices=none", format_speed(decode));
    }
  }

  void context() {
    const int context = plan_.kv.context;
    const int trained = model_.shape.trained_context;
    if (context > trained) {
      warn("model.context is {}, but the model was trained for {} tokens: answers may degrade beyond that", context,
           trained);
    } else if (context < trained && !config_.model.context) {
      const bool has_disk = machine_.disk.fault.empty() && plan_.disk.left() >= plan_.format.bytes();
      warn(
          "the context is {} tokens, not the trained {}, since the KV tiers hold no more: for more, set model.context "
          "or {}",
          context, trained, has_disk ? "raise kv.disk" : "put kv.dir on a disk with room");
    }
    const int64_t primary = int64_t{plan_.kv.primary_blocks()} * plan_.format.tokens();
    if (plan_.kv.borrowed_blocks > 0) {
      note(
          "beyond {} tokens, KV takes VRAM from the expert cache, up to {} tokens in all, and gives it back afterwards",
          int64_t{plan_.kv.own_device_blocks()} * plan_.format.tokens(), primary);
    }
    if (context <= primary) return;
    const int64_t in_memory = (int64_t{plan_.kv.device_blocks()} + plan_.kv.host_blocks) * plan_.format.tokens();
    const std::string where = in_memory == primary   ? "disk"
                              : in_memory >= context ? "RAM"
                                                     : fmt::format("RAM, and beyond {} to disk", in_memory);
    const std::string before = format_speed(decode_at(plan_, primary));
    const std::string after = format_speed(decode_at(plan_, context));
    const std::string change = before == after ? fmt::format("stays at {} tok/s up to", after)
                                               : fmt::format("slows from {} tok/s there to {} at", before, after);
    note("a sequence beyond {} tokens spills its KV to {}; decode then {} {} tokens", primary, where, change, context);
  }

  void kv_type() {
    const int depth = std::min(likely_context(model_, config_), plan_.kv.context);
    if (config_.kv.type == "q8_0" || int64_t{plan_.kv.primary_blocks()} * plan_.format.tokens() >= depth) return;
    const std::optional<Plan> plan = plan_with({"kv.type=q8_0"});
    if (!plan || plan->kv.context < depth) return;
    const double own = decode_at(plan_, depth), other = decode_at(*plan, depth);
    if (other < kWorthTelling * own) return;
    note("with --set kv.type=q8_0, at some cost in accuracy, decode at {} tokens is {} tok/s instead of {}", depth,
         format_speed(other), format_speed(own));
  }

  void sequences() {
    if (config_.server.parallel || plan_.kv.slots >= kDefaultParallel) return;
    const std::string setting = fmt::format("server.parallel={}", kDefaultParallel);
    const std::optional<Plan> plan = plan_with({setting});
    note("it runs {} at once, and further requests wait: with --set {}, {}", format_count(plan_.kv.slots, "sequence"),
         setting, plan ? describe_losses(*plan) : "it does not fit");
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
    note("the plan is made for decode: with --set {}, a prompt of {} tokens is read {:.1f} times as fast, but {}",
         setting, plan_.predicted.long_prompt, gain, describe_losses(*plan));
  }

  // A slower card that has few layers or none, for the sake of shorter texts, could keep a long one's KV out of RAM.
  void other_split() {
    const int context = plan_.kv.context;
    const bool spills = int64_t{plan_.kv.primary_blocks()} * plan_.format.tokens() < context;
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
          "with --set '{}', decode is {} tok/s at {} tokens instead of {}, and {} near the start instead of {}",
          fmt::join(settings, "' --set '"), format_speed(deep), context, format_speed(own),
          format_speed(split->predicted.decode), format_speed(plan_.predicted.decode));
    }
    if (!advice.empty()) warn("the longest texts would be faster with another split: {}", advice);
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
    note("the plan is made for texts of up to {} tokens: with --set {}, short ones decode at {} tok/s instead of {}",
         likely_context(model_, config_), setting, format_speed(decode), format_speed(plan_.predicted.decode));
  }

  // An automatic disk tier takes at most half of the free space, so a long context can still push experts out of
  // memory.
  void crowding() {
    if (!config_.model.context || config_.kv.disk.kind != Size::Kind::kAuto) return;
    if (plan_.holds_everything() || plan_.kv.disk_blocks >= plan_.format.blocks_for(plan_.kv.context)) return;
    const std::string setting = disk_setting_for(plan_.kv.context, plan_.format);
    const double decode = decode_with(setting);
    if (decode < kWorthTelling * plan_.predicted.decode) return;
    warn(
        "the KV cache for model.context takes memory from the experts: with --set {}, short sequences decode at {} "
        "tok/s instead of {}",
        setting, format_speed(decode), format_speed(plan_.predicted.decode));
  }

  void headroom() {
    if (spared_headroom(plan_) > 0.25) return;
    warn("the plan leaves hardly any RAM to the rest of the machine, so another program could make it run out");
  }

  void kv_tiers() {
    const auto too_small = [&](std::string_view key, const Size& size, int blocks) {
      if (!is_on(size) || blocks > 0) return;
      warn("{} is too small for a block of {} tokens, which takes {}, so that tier is off", key, plan_.format.tokens(),
           format_bytes(plan_.format.bytes()));
    };
    if (plan_.has_gpu()) too_small("kv.vram", config_.kv.vram, plan_.kv.vram_blocks);
    too_small("kv.host", config_.kv.host, plan_.kv.host_blocks);
    too_small("kv.disk", config_.kv.disk, plan_.kv.disk_blocks);
    if (!machine_.disk.fault.empty() && config_.kv.disk.kind == Size::Kind::kAuto) {
      warn("there is no KV tier on disk, since {}", machine_.disk.fault);
    }
  }

  void experts() {
    const uint64_t all = model_.expert_bytes();
    if (plan_.has_gpu() && config_.experts.vram.resolve(plan_.gpus.front().capacity) > all) {
      note("experts.vram is more than the model needs: its routed experts take {}", format_bytes(all));
    }
    if (plan_.experts_on_disk > 0) {
      warn(
          "{} of the {} of experts do not fit in {}: they are read from the model file on demand, so the disk sets "
          "the speed",
          format_bytes(plan_.experts_on_disk), format_bytes(all),
          config_.experts.host.kind == Size::Kind::kAuto ? "memory" : "experts.host");
    } else if (plan_.host_mode() == HostMode::kMmap && config_.experts.mode == "auto") {
      note("experts are mapped from the model file, as there is no room to pin a copy of them all");
    }
    const auto has_fixed = [](const Plan::Partition& partition) { return !partition.experts.fixed.empty(); };
    if (std::ranges::any_of(plan_.partitions, has_fixed)) {
      note(
          "RAM has no room for a copy of all the experts, so {} of them stay in VRAM for good, and only the rest are "
          "pinned",
          format_bytes(all - plan_.host.experts));
    }
    if (plan_.host_mode() == HostMode::kUnpinned) {
      const std::string& refusal = plan_.choice.gpus.front().pin_refusal;
      warn("the GPU cannot pin the experts ({}): {}",
           refusal.empty() ? "it has no VRAM to spare for their page tables" : refusal, kWithoutPinning);
    }
    if (plan_.host_mode() == HostMode::kCached && config_.experts.mode != "auto") {
      note("experts.mode has no effect, as experts.host is less than the experts: that memory is a cache of them");
    }
    if (plan_.has_gpu() && plan_.host_mode() && !plan_.streams_experts()) {
      warn("the GPU has no room to take experts over the link, so long prompts run at the CPU's speed{}",
           plan_.experts_in_vram() == all ? " once KV has taken VRAM from the expert cache" : "");
    } else if (plan_.experts_in_vram() > 0 && plan_.experts_in_vram() < all) {
      note(
          "the prediction is for uniform routing: a trained model reuses its experts, and hits the VRAM cache more "
          "often");
    }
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
    const double waited = other.predicted.first_token_seconds / plan_.predicted.first_token_seconds;
    return waited < kWorthNoting ? text : text + fmt::format(", and a long prompt takes {:.1f} times as long", waited);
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

  static bool is_on(const Size& size) { return size.bytes > 0 || size.share > 0; }

  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) {
    plan_.warnings.push_back(fmt::format(format, std::forward<Args>(args)...));
  }
  template <class... Args>
  void note(fmt::format_string<Args...> format, Args&&... args) {
    plan_.notes.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  Plan& plan_;
  const ModelOutline& model_;
  const Machine& machine_;
  const Config& config_;
};

}  // namespace

void add_notes(Plan& plan, const ModelOutline& model, const Machine& machine, const Config& config) {
  Annotator annotator(plan, model, machine, config);
  annotator.processors();
  annotator.dense_weights();
  annotator.context();
  annotator.other_split();
  annotator.crowding();
  annotator.short_texts();
  annotator.kv_type();
  annotator.long_prompts();
  annotator.sequences();
  annotator.headroom();
  annotator.kv_tiers();
  annotator.experts();
}

}  // namespace moraine
