#include "engine/plan/notes.h"

#include "core/units.h"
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
    for (size_t i = 1; i < gpus.size(); ++i) {
      if (!gpus[i].fault.empty()) {
        warn("GPU {} is not used: {}", gpus[i].ordinal, gpus[i].fault);
      } else if (plan_.further[i - 1].experts == 0) {
        note("{} is not used: it could only hold experts, and {}", plan_.choice.label(static_cast<int>(i)),
             plan_.experts.host ? "has no room for one" : "the others hold them all");
      }
    }
    if (plan_.choice.kind == DeviceKind::kCuda && config_.gpu.memory.resolve(0) > plan_.device->capacity) {
      warn("gpu.memory allows {}, but the GPU has only {} free", format_bytes(config_.gpu.memory.bytes),
           format_bytes(plan_.device->capacity));
    }
    if (plan_.choice.kind == DeviceKind::kEmulated && plan_.device->used() > plan_.host.left()) {
      warn("an emulated device's memory is RAM too, and its {} do not fit beside the rest: lower gpu.memory",
           format_bytes(plan_.device->used()));
    }
    if (plan_.threads > machine_.host.cores) {
      warn("cpu.threads is {}, but this process has {} physical cores, and more threads than that are seldom faster",
           plan_.threads, machine_.host.cores);
    }
  }

  void context() {
    const int context = plan_.kv.context;
    const int trained = model_.shape.trained_context;
    if (context > trained) {
      warn("model.context is {}, but the model was trained for {} tokens: answers may degrade beyond that", context,
           trained);
    } else if (context < trained && !config_.model.context) {
      warn(
          "the context is {} tokens, not the trained {}, since the KV tiers hold no more: for more, set model.context "
          "or raise kv.disk",
          context, trained);
    }
    const int64_t primary = int64_t{plan_.kv.primary_blocks()} * plan_.format.tokens();
    if (context <= primary) return;
    const int64_t in_memory = (int64_t{plan_.kv.device_blocks()} + plan_.kv.host_blocks) * plan_.format.tokens();
    const std::string where = in_memory == primary   ? "disk"
                              : in_memory >= context ? "RAM"
                                                     : fmt::format("RAM, and beyond {} to disk", in_memory);
    const std::string before = format_speed(predict_decode_at(model_, machine_, plan_, primary));
    const std::string after = format_speed(predict_decode_at(model_, machine_, plan_, context));
    const std::string change = before == after ? fmt::format("stays at {} tok/s up to", after)
                                               : fmt::format("slows from {} tok/s there to {} at", before, after);
    note("a sequence beyond {} tokens spills its KV to {}; decode then {} {} tokens", primary, where, change, context);
  }

  // An automatic disk tier is small, so a long context can push the experts out of memory while the disk stays empty.
  void crowding() {
    constexpr double kWorthTelling = 1.25;
    if (!config_.model.context || config_.kv.disk.kind != Size::Kind::kAuto) return;
    const std::string setting = disk_setting_for(plan_.kv.context, plan_.format);
    double decode = 0;
    try {
      decode = predict_speeds(model_, machine_, place(model_, machine_, with_settings(config_, {setting}))).decode;
    } catch (const Error&) {
      return;
    }
    if (decode < kWorthTelling * plan_.predicted.decode) return;
    warn(
        "the KV cache for model.context takes memory from the experts: with --set {}, short sequences decode at {} "
        "tok/s instead of {}",
        setting, format_speed(decode), format_speed(plan_.predicted.decode));
  }

  void kv_tiers() {
    const auto too_small = [&](std::string_view key, const Size& size, int blocks) {
      if (!is_on(size) || blocks > 0) return;
      warn("{} is too small for a block of {} tokens, which takes {}, so that tier is off", key, plan_.format.tokens(),
           format_bytes(plan_.format.bytes()));
    };
    if (plan_.device) too_small("kv.vram", config_.kv.vram, plan_.kv.vram_blocks);
    too_small("kv.host", config_.kv.host, plan_.kv.host_blocks);
    too_small("kv.disk", config_.kv.disk, plan_.kv.disk_blocks);
    if (!machine_.disk.fault.empty() && config_.kv.disk.kind == Size::Kind::kAuto) {
      warn("there is no KV tier on disk, since {}", machine_.disk.fault);
    }
  }

  void experts() {
    const uint64_t all = model_.expert_bytes();
    if (plan_.device && config_.experts.vram.resolve(plan_.device->capacity) > all) {
      note("experts.vram is more than the model needs: its routed experts take {}", format_bytes(all));
    }
    if (plan_.experts_on_disk > 0) {
      warn(
          "{} of the {} of experts do not fit in {}: they are read from the model file on demand, so the disk sets "
          "the speed",
          format_bytes(plan_.experts_on_disk), format_bytes(all),
          config_.experts.host.kind == Size::Kind::kAuto ? "memory" : "experts.host");
    } else if (plan_.experts.host == HostMode::kMmap && config_.experts.mode == "auto") {
      note("experts are mapped from the model file, as there is no room to pin a copy of them all");
    }
    if (!plan_.experts.fixed.empty()) {
      note(
          "RAM has no room for a copy of all the experts, so {} of them stay in VRAM for good, and only the rest are "
          "pinned",
          format_bytes(all - plan_.host.experts));
    }
    if (plan_.experts.host == HostMode::kUnpinned) {
      const std::string& refusal = plan_.choice.gpus.front().pin_refusal;
      warn("the GPU cannot pin the experts ({}): {}",
           refusal.empty() ? "it has no VRAM to spare for their page tables" : refusal, kWithoutPinning);
    }
    if (plan_.experts.host == HostMode::kCached && config_.experts.mode != "auto") {
      note("experts.mode has no effect, as experts.host is less than the experts: that memory is a cache of them");
    }
    if (plan_.device && plan_.experts.host && plan_.experts.piece_bytes == 0) {
      warn("the GPU has no room to take experts over the link, so long prompts run at the CPU's speed");
    } else if (plan_.experts.host && plan_.experts_in_vram() > 0) {
      note(
          "the prediction is for uniform routing: a trained model reuses its experts, and hits the VRAM cache more "
          "often");
    }
  }

 private:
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
  annotator.context();
  annotator.crowding();
  annotator.kv_tiers();
  annotator.experts();
}

}  // namespace moraine
