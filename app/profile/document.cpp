#include "app/profile/document.h"

#include "core/units.h"
#include "engine/advice/profile.h"
#include "io/probe/processors.h"

namespace moraine::profile {
namespace {

const char* lane_of(Activity activity, bool has_gpu) {
  using enum Activity;
  switch (activity) {
    case kDevice:
    case kLayer:
    case kAttention:
    case kDraft:
    case kAwaitHost:
    case kAwaitLink:
      return has_gpu ? "gpu" : "cpu";
    case kCpuExperts:
    case kCpuAttention:
      return "cpu";
    case kFetch:
    case kUpload:
    case kKvCopy:
      return has_gpu ? "link" : "cpu";
    case kExpertDisk:
    case kKvDisk:
    case kTable:
      return "disk";
    default:
      return "host";
  }
}

Json describe_phase(const Profile& profile, const Balance& balance) {
  Json phase = describe(balance);
  Json& buses = phase["buses"] = Json::object();
  const auto bus = [&](const char* key, uint64_t bytes, std::optional<double> limit) {
    buses[key] = {{"bytes", bytes},
                  {"gbs", balance.wall > 0 ? static_cast<double>(bytes) / balance.wall / kGigabyte : 0},
                  {"limit_gbs", limit ? Json(*limit / kGigabyte) : Json()}};
  };
  bus("ram", profile.ram_bytes(balance), profile.limits.ram);
  if (profile.plan.has_gpu()) bus("link", balance.link_bytes(), profile.limits.link);
  bus("disk", balance.disk_read_bytes(), profile.limits.disk);
  const ExpertCounts& experts = balance.experts;
  phase["experts"] = {{"vram_hits", experts.vram_hits()}, {"link", experts.link}, {"cpu", experts.cpu}};
  return phase;
}

Json summary_of(const Profile& profile, const EngineInfo& info, std::string_view workload) {
  Json advice = Json::array();
  for (const Profile::Advice& each : profile.advice) {
    advice.push_back({{"set", each.setting}, {"predicted_decode_tps", each.decode}, {"reason", each.reason}});
  }
  return {{"device", name(info.device)},
          {"device_name", info.device_name},
          {"model", info.model_name},
          {"cpu", probe_processors().model},
          {"threads", info.threads},
          {"isa", info.isa},
          {"workload", workload},
          {"decode", describe_phase(profile, profile.capture.decode.balance)},
          {"prefill", describe_phase(profile, profile.capture.prefill.balance)},
          {"speculation", describe(info.drafter, profile.capture.decode.balance.speculation)},
          {"bottleneck", profile.verdict.bottleneck},
          {"bottleneck_resource", profile.verdict.resource},
          {"findings", profile.verdict.findings},
          {"advice", advice}};
}

// Milliseconds a step, by layer and share.
Json layers_of(const Capture::Phase& phase) {
  std::vector<Shares> layers = phase.layers;
  for (Shares& layer : layers) {
    for (double& time : layer) time *= 1e3 / static_cast<double>(std::max<uint64_t>(phase.balance.steps, 1));
  }
  return layers;
}

Json heat_of(const Profile& profile) {
  Json rows = Json::array();
  for (size_t l = 0; l < profile.model.layers.size(); ++l) {
    std::vector<int> uses(profile.model.layers[l].shape.count);
    for (const int16_t expert : profile.capture.routes[l]) {
      if (expert >= 0) ++uses[expert];
    }
    rows.push_back({{"layer", profile.model.layers[l].block}, {"uses", uses}});
  }
  return rows;
}

// Pairs of a cache's bytes and its hit rate.
Json hit_curve_of(const Profile& profile) {
  constexpr int kPoints = 64;
  const auto& layers = profile.model.layers;
  Json points = Json::array();
  const int steps = std::min(kPoints, profile.model.shape.experts);
  for (int step = 0; step <= steps && !layers.empty(); ++step) {
    uint64_t bytes = 0;
    double rate = 0;
    for (size_t l = 0; l < layers.size(); ++l) {
      const int slots = layers[l].shape.count * step / steps;
      bytes += slots * layers[l].expert_bytes();
      rate += profile.hit_rates[l][slots] / static_cast<double>(layers.size());
    }
    points.push_back({bytes, rate});
  }
  return points;
}

Json tiers_of(const Profile& profile) {
  const Plan& plan = profile.plan;
  const ByTier<int> capacity = {plan.kv.vram_blocks, plan.kv.host_blocks, plan.kv.disk_blocks};
  Json tiers = Json::array();
  for (const Tier tier : kTiers) {
    Json used = Json::array();
    for (const auto& [time, blocks] : profile.capture.occupancy) {
      used.push_back({1e-9 * static_cast<double>(time - profile.capture.begin),
                      std::min(blocks[tier], capacity[tier]) * plan.format.bytes()});
    }
    tiers.push_back({{"capacity", capacity[tier] * plan.format.bytes()}, {"used", used}});
  }
  return tiers;
}

// Times are microseconds since the capture began. A span is [activity, layer, begin, end, stalls].
Json steps_of(const Capture::Phase& phase, int64_t origin) {
  const auto micro = [&](int64_t time) { return static_cast<double>(time - origin) / 1e3; };
  Json steps = Json::array();
  for (const Capture::Step& step : phase.steps) {
    Json spans = Json::array();
    for (const Span& span : step.spans) {
      spans.push_back({static_cast<int>(span.activity), span.layer, micro(span.begin), micro(span.end), span.stalls});
    }
    steps.push_back(
        {{"tokens", step.tokens}, {"begin", micro(step.begin)}, {"end", micro(step.end)}, {"spans", spans}});
  }
  return steps;
}

}  // namespace

Json describe(const Balance& balance) {
  Json shares = Json::object();
  for (int share = 0; share < kShareCount; ++share) shares[kShares[share].key] = 1e3 * balance.shares[share];
  return {{"tokens", balance.tokens},
          {"steps", balance.steps},
          {"tps", balance.speed()},
          {"wall_ms", 1e3 * balance.wall},
          {"gpu_busy_ms", 1e3 * balance.gpu_busy()},
          {"cpu_busy_ms", 1e3 * balance.cpu_busy()},
          {"overlap_ms", 1e3 * balance.overlap()},
          {"wait_ms", 1e3 * balance.wait()},
          {"shares_ms", shares}};
}

Json describe(DrafterKind drafter, const SpeculationCounts& counts) {
  const auto or_null = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  return {{"drafter", name(drafter)},
          {"drafted", counts.drafted},
          {"accepted", counts.accepted},
          {"acceptance", or_null(counts.acceptance())},
          {"draft_ms", 1e3 * counts.draft_seconds},
          {"actual_ms", 1e3 * counts.seconds},
          {"plain_ms", 1e3 * counts.plain_seconds},
          {"speedup", or_null(counts.speedup())}};
}

std::string explain_speculation(const Json& speculation) {
  const auto drafter = speculation.at("drafter").get<std::string>();
  if (drafter == name(DrafterKind::kOff)) return "off";
  const auto drafted = speculation.at("drafted").get<uint64_t>();
  if (drafted == 0) return drafter + ", which had nothing worth verifying";
  std::string text =
      fmt::format("{}: {:.0f}% of {} accepted", drafter, 100 * speculation.at("acceptance").get<double>(), drafted);
  if (const Json& speedup = speculation.at("speedup"); !speedup.is_null()) {
    text += fmt::format(", which made decoding {:.2f} times as fast", speedup.get<double>());
  }
  return text;
}

Json describe_shares() {
  Json shares = Json::array();
  for (const ShareInfo& share : kShares) {
    shares.push_back({{"key", share.key}, {"resource", share.resource}, {"label", share.label}});
  }
  return shares;
}

Json document_of(const Profile& profile, const EngineInfo& info, std::string_view workload) {
  const Capture& capture = profile.capture;
  Json activities = Json::array();
  for (size_t i = 0; i < kActivityNames.size(); ++i) {
    activities.push_back(
        {{"name", kActivityNames[i]}, {"lane", lane_of(static_cast<Activity>(i), profile.plan.has_gpu())}});
  }
  Json detail = {{"shares", describe_shares()},
                 {"activities", activities},
                 {"layers", {{"decode", layers_of(capture.decode)}, {"prefill", layers_of(capture.prefill)}}},
                 {"heat", heat_of(profile)},
                 {"hit_curve", hit_curve_of(profile)},
                 {"experts",
                  {{"vram", profile.plan.experts_in_vram()},
                   {"host", profile.plan.host.experts},
                   {"disk", profile.plan.experts_on_disk}}},
                 {"tiers", tiers_of(profile)}};
  Json steps = {{"decode", steps_of(capture.decode, capture.begin)},
                {"prefill", steps_of(capture.prefill, capture.begin)}};
  return {{"summary", summary_of(profile, info, workload)}, {"detail", std::move(detail)}, {"steps", std::move(steps)}};
}

}  // namespace moraine::profile
