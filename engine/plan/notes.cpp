#include "engine/plan/notes.h"

#include "core/units.h"
#include "engine/plan/alternatives.h"
#include "engine/plan/overall_speed.h"
#include "engine/plan/prediction.h"

namespace moraine {
namespace {

class Annotator {
 public:
  Annotator(Plan& plan, const ModelOutline& model, const Machine& machine, const Config& config)
      : plan_(plan), model_(model), machine_(machine), config_(config) {}

  void processors() {
    const auto& gpus = plan_.choice.gpus;
    if (gpus.empty() && !config_.gpu.devices) plan_.note("no NVIDIA GPU was found: running on the CPU");
    if (gpus.empty() && (is_on(config_.experts.vram) || is_on(config_.kv.vram))) {
      plan_.warn("experts.vram and kv.vram have no effect without a GPU");
    }
    if (gpus.empty() && (config_.gpu.layers || is_on(config_.gpu.dense))) {
      plan_.warn("gpu.layers and gpu.dense have no effect without a GPU");
    }
    for (size_t i = 1; i < gpus.size(); ++i) {
      if (!gpus[i].fault.empty()) {
        plan_.warn("GPU {} is not used: {}", gpus[i].ordinal, gpus[i].fault);
      } else if (i >= plan_.partitions.size() && plan_.gpus[i].experts == 0) {
        plan_.note("{} is not used: {}", plan_.choice.label(static_cast<int>(i)),
                   plan_.holds_everything() ? "the others hold everything" : "most texts are faster without it");
      }
    }
    if (plan_.choice.kind == DeviceKind::kCuda && !machine_.host.is_unified &&
        config_.gpu.memory.resolve(0) > plan_.gpus.front().capacity) {
      plan_.warn("gpu.memory allows {}, but the GPU has only {} free", format_bytes(config_.gpu.memory.bytes),
                 format_bytes(plan_.gpus.front().capacity));
    }
    if (plan_.choice.kind == DeviceKind::kEmulated &&
        plan_.gpus.front().used() > plan_.host.left() + plan_.spare_for_requests) {
      plan_.warn("an emulated device's memory is RAM too, and its {} do not fit beside the rest: lower gpu.memory",
                 format_bytes(plan_.gpus.front().used()));
    }
    for (const Machine::Gpu& gpu : gpus) {
      const bool is_guessed = plan_.choice.kind == DeviceKind::kCuda && gpu.bandwidth.source == Rate::Source::kAssumed;
      if (!is_guessed || gpu.name.empty() || !gpu.fault.empty()) continue;
      plan_.warn("{} is no card that Moraine knows, so its rates are assumed: a machine file can give its bandwidth",
                 quote(gpu.name));
      break;
    }
    if (plan_.threads > machine_.host.cores) {
      plan_.warn(
          "cpu.threads is {}, but this process has {} physical cores, and more threads than that are seldom faster",
          plan_.threads, machine_.host.cores);
    }
  }

  void dense_weights() {
    if (plan_.dense_in_ram() == 0) return;
    const bool is_sized = is_on(config_.kv.vram) || is_on(config_.experts.vram);
    plan_.warn("{} of the {} of dense weights stay in RAM, {}, and every token reads them from there",
               format_bytes(plan_.host.dense), format_bytes(model_.dense_bytes),
               config_.gpu.dense.kind != Size::Kind::kAuto ? "beyond gpu.dense"
               : plan_.experts_go_first                    ? "so that fewer experts are read from disk"
               : is_sized ? "since VRAM has no room for them beside the sizes that you set"
                          : "since VRAM has no room for them");
  }

  void context() {
    const int context = plan_.kv.context;
    const int trained = model_.shape.trained_context;
    if (context > trained) {
      plan_.warn("model.context is {}, but the model was trained for {} tokens: answers may degrade beyond that",
                 context, trained);
    } else if (context < trained && !config_.model.context) {
      const bool has_disk = machine_.disk.fault.empty() && plan_.disk.left() >= plan_.format.bytes();
      plan_.warn(
          "the context is {} tokens, not the trained {}, since the KV tiers hold no more: for more, set model.context "
          "or {}",
          context, trained, has_disk ? "raise kv.disk" : "put kv.dir on a disk with room");
    }
    const int64_t primary = plan_.primary_tokens();
    if (plan_.kv.borrowed_blocks > 0) {
      plan_.note(
          "beyond {} tokens, KV takes VRAM from the expert cache, up to {} tokens in all, and gives it back afterwards",
          int64_t{plan_.kv.own_device_blocks()} * plan_.format.tokens(), primary);
    }
    if (context <= primary) return;
    const int64_t in_memory = (int64_t{plan_.kv.device_blocks()} + plan_.kv.host_blocks) * plan_.format.tokens();
    const std::string where = in_memory == primary   ? "disk"
                              : in_memory >= context ? "RAM"
                                                     : fmt::format("RAM, and beyond {} to disk", in_memory);
    const std::string before = format_speed(predict_decode_at(model_, machine_, plan_, primary));
    const std::string after = format_speed(predict_decode_at(model_, machine_, plan_, context));
    const std::string change = before == after ? fmt::format("stays at {} tok/s up to", after)
                                               : fmt::format("slows from {} tok/s there to {} at", before, after);
    plan_.note("a sequence beyond {} tokens spills its KV to {}; decode then {} {} tokens", primary, where, change,
               context);
  }

  void headroom() {
    if (spared_headroom(plan_) > 0.25) return;
    plan_.warn("the plan leaves hardly any RAM to the rest of the machine, so another program could make it run out");
  }

  void kv_tiers() {
    const auto too_small = [&](std::string_view key, const Size& size, int blocks) {
      if (!is_on(size) || blocks > 0) return;
      plan_.warn("{} is too small for a block of {} tokens, which takes {}, so that tier is off", key,
                 plan_.format.tokens(), format_bytes(plan_.format.bytes()));
    };
    if (plan_.has_gpu()) too_small("kv.vram", config_.kv.vram, plan_.kv.vram_blocks);
    too_small("kv.host", config_.kv.host, plan_.kv.host_blocks);
    too_small("kv.disk", config_.kv.disk, plan_.kv.disk_blocks);
    if (!machine_.disk.fault.empty() && config_.kv.disk.kind == Size::Kind::kAuto) {
      plan_.warn("there is no KV tier on disk, since {}", machine_.disk.fault);
    }
  }

  void experts() {
    const uint64_t all = model_.expert_bytes();
    if (plan_.has_gpu() && config_.experts.vram.resolve(plan_.gpus.front().capacity) > all) {
      plan_.note("experts.vram is more than the model needs: its routed experts take {}", format_bytes(all));
    }
    if (plan_.experts_on_disk > 0) {
      plan_.warn(
          "{} of the {} of experts do not fit in {}: they are read from the model file on demand, so the disk sets "
          "the speed",
          format_bytes(plan_.experts_on_disk), format_bytes(all),
          config_.experts.host.kind == Size::Kind::kAuto ? "memory" : "experts.host");
    } else if (plan_.host_mode() == HostMode::kMmap && config_.experts.mode == "auto") {
      plan_.note("experts are mapped from the model file, as there is no room to pin a copy of them all");
    }
    const auto has_fixed = [](const Plan::Partition& partition) { return !partition.experts.fixed.empty(); };
    if (std::ranges::any_of(plan_.partitions, has_fixed)) {
      plan_.note(
          "RAM has no room for a copy of all the experts, so {} of them stay in VRAM for good, and only the rest are "
          "pinned",
          format_bytes(all - plan_.host.experts));
    }
    if (plan_.host_mode() == HostMode::kUnpinned) {
      const std::string& refusal = plan_.choice.gpus.front().pin_refusal;
      plan_.warn("the GPU cannot pin the experts ({}): {}",
                 refusal.empty() ? "it has no VRAM to spare for their page tables" : refusal, kWithoutPinning);
    }
    if (plan_.host_mode() == HostMode::kCached && config_.experts.mode != "auto") {
      plan_.note(
          "experts.mode has no effect, as experts.host is less than the experts: that memory is a cache of them");
    }
    if (plan_.has_gpu() && plan_.host_mode() && !plan_.streams_experts()) {
      plan_.warn("the GPU has no room to take experts over the link, so long prompts run at the CPU's speed{}",
                 plan_.experts_in_vram() == all ? " once KV has taken VRAM from the expert cache" : "");
    } else if (plan_.experts_in_vram() > 0 && plan_.experts_in_vram() < all) {
      plan_.note(
          "the prediction is for uniform routing: a trained model reuses its experts, and hits the VRAM cache more "
          "often");
    }
  }

 private:
  static bool is_on(const Size& size) { return size.bytes > 0 || size.share > 0; }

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
  offer_alternatives(plan, model, machine, config);
  annotator.headroom();
  annotator.kv_tiers();
  annotator.experts();
}

}  // namespace moraine
