#include "engine/advice/advice.h"

#include "core/units.h"
#include "engine/plan/placement.h"
#include "io/config/config_file.h"

namespace moraine {
namespace {

constexpr double kLeastGain = 1.05;
constexpr double kTie = 1.03;  // within which the value listed first is kept

// A setting, and the values that are tried for it.
struct Lever {
  std::string key;
  std::vector<std::string> values;
};

std::string size_text(double bytes) { return fmt::format("{}MiB", ceil_div(static_cast<uint64_t>(bytes), +kMiB)); }

std::vector<Lever> levers_of(const Profile& profile) {
  const Plan& plan = profile.plan;
  // A KV tier of twice what the longest step read, so that the sequences have room to grow.
  const std::string kv = size_text(2 * (profile.kv_tokens() + 256) * static_cast<double>(plan.kv_bytes_per_token()));
  std::vector<Lever> levers = {{"cpu.threads", {"auto"}},  {"cpu.isa", {"auto"}},     {"experts.host", {"auto"}},
                               {"experts.mode", {"auto"}}, {"kv.host", {"auto", kv}}, {"kv.type", {"q8_0"}}};
  if (!plan.has_gpu()) return levers;
  const auto experts = static_cast<double>(profile.model.expert_bytes());
  levers.push_back({"experts.vram", {"auto", size_text(experts / 2), size_text(experts / 4)}});
  levers.push_back({"kv.vram", {"auto", kv}});
  levers.push_back({"gpu.dense", {"auto"}});
  // gpu.link slows only an emulated device, and gpu.memory is that device's size but only a cap on a real GPU.
  levers.push_back({plan.choice.kind == DeviceKind::kEmulated ? "gpu.link" : "gpu.memory", {"auto"}});
  return levers;
}

// In words for the user, how `plan` differs from the plan that was profiled.
std::string reason_for(const Profile& profile, const Config& config, const Plan& plan, const StepEstimate& estimate) {
  const Plan& now = profile.plan;
  std::vector<std::string> parts;
  if (plan.threads != now.threads) parts.push_back(fmt::format("{} threads instead of {}", plan.threads, now.threads));
  if (config.cpu.isa != profile.config.cpu.isa) parts.emplace_back("the fastest kernels that this processor runs");
  if (config.gpu.link != profile.config.gpu.link) parts.emplace_back("the emulated link is no longer slowed down");
  if (plan.held_experts() != now.held_experts()) {
    parts.push_back(fmt::format("{} of experts in VRAM, serving {:.0f}% of uses instead of {:.0f}%",
                                format_bytes(plan.experts_in_vram()), 100 * estimate.hit_rate(plan),
                                100 * estimate.hit_rate(now)));
  }
  if (plan.dense_in_ram() != now.dense_in_ram()) {
    parts.push_back(fmt::format("{} of dense weights in RAM instead of {}", format_bytes(plan.dense_in_ram()),
                                format_bytes(now.dense_in_ram())));
  }
  if (plan.experts_on_disk != now.experts_on_disk) {
    parts.push_back(fmt::format("{} of experts left on disk instead of {}", format_bytes(plan.experts_on_disk),
                                format_bytes(now.experts_on_disk)));
  }
  if (plan.host_mode() == HostMode::kPinned && now.host_mode() != HostMode::kPinned && plan.has_gpu()) {
    parts.emplace_back("pinned experts, which the link can share with the CPU");
  }
  const auto tier = [&](std::string_view where, int blocks, int before) {
    if (blocks == before) return;
    parts.push_back(fmt::format("{} tokens of KV in {} instead of {}", int64_t{blocks} * plan.format.tokens(), where,
                                int64_t{before} * now.format.tokens()));
  };
  if (config.kv != profile.config.kv) {
    tier("VRAM", plan.kv.vram_blocks, now.kv.vram_blocks);
    if (config.kv.vram == profile.config.kv.vram) tier("RAM", plan.kv.host_blocks, now.kv.host_blocks);
  }
  if (config.kv.type != profile.config.kv.type) parts.emplace_back("it changes the model's output slightly");
  if (plan.kv.context < now.kv.context) parts.push_back(fmt::format("the context falls to {} tokens", plan.kv.context));
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : "; ") + part;
  return text;
}

}  // namespace

// Each value is planned afresh and priced by StepEstimate. The estimate is used only as a ratio to its own figure for
// the present settings, which then scales the measured speed, so that most of its bias cancels.
std::vector<Profile::Advice> advise(const Profile& profile, PaceProbe probe) {
  const Balance& measured = profile.capture.decode.balance;
  if (measured.steps == 0) return {};
  StepEstimate estimate(profile, std::move(probe));
  const double now = estimate.speed(profile.config, profile.plan);
  std::vector<Profile::Advice> advice;
  for (const auto& [key, values] : levers_of(profile)) {
    std::optional<Profile::Advice> best;
    for (const std::string& value : values) {
      const std::string setting = fmt::format("{}={}", key, value);
      const Config config = with_settings(profile.config, {setting});
      if (config == profile.config) continue;
      std::optional<Plan> plan;
      try {
        plan = place(profile.model, profile.machine, config);
      } catch (const Error&) {
        continue;  // It does not fit, or does not suit the model.
      }
      if (plan->kv.context < std::min<double>(profile.kv_tokens(), profile.plan.kv.context)) continue;
      const double speed = estimate.speed(config, *plan) * measured.speed() / now;
      if (speed < (best ? kTie * best->decode : kLeastGain * measured.speed())) continue;
      best = {setting, speed, reason_for(profile, config, *plan, estimate)};
    }
    if (best) advice.push_back(*best);
  }
  std::ranges::sort(advice, std::greater<>(), &Profile::Advice::decode);
  return advice;
}

}  // namespace moraine
