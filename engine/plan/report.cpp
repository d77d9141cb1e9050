#include "engine/plan/report.h"

#include "core/units.h"
#include "engine/plan/throughput.h"

namespace moraine {

Plan::Budget shown_budget(const Plan& plan, int place, const Config& config) {
  Plan::Budget budget = plan.gpus[place];
  const auto partition = std::ranges::find(plan.partitions, place, &Plan::Partition::place);
  if (!config.model.context || partition == plan.partitions.end()) return budget;
  const int loans =
      std::clamp(plan.format.blocks_for(plan.kv.context) - partition->own_blocks, 0, partition->experts.loans);
  budget.experts -= loans * partition->experts.loan_bytes;
  budget.kv += loans * partition->experts.loan_bytes;
  return budget;
}

// Cards that are alike are listed once.
std::vector<ShownRate> rates_behind(const Machine& machine, const Plan& plan) {
  const Throughput cpu = cpu_throughput(machine.host, plan.threads, Reading::kExperts);
  const bool is_measured = machine.host.dense_rates.contains(plan.threads);
  std::vector<ShownRate> rates = {
      {"RAM", machine.host.bandwidth},
      {"CPU decode", {cpu.bytes, is_measured ? Rate::Source::kMeasured : Rate::Source::kAssumed}},
      {"CPU arithmetic", {2 * cpu.products}, true}};
  const std::vector<int> places = plan.gpus_in_use();
  const auto add = [&](const std::string& what, Rate Machine::Gpu::* member, bool is_flops) {
    const auto value_at = [&](int place) { return (plan.choice.gpus[place].*member).value; };
    const bool are_alike = std::ranges::all_of(places, [&](int place) { return value_at(place) == value_at(0); });
    for (const int place : places) {
      rates.push_back({are_alike ? what : fmt::format("{}'s {}", plan.choice.label(place), what),
                       plan.choice.gpus[place].*member, is_flops});
      if (are_alike) break;
    }
  };
  if (plan.choice.kind == DeviceKind::kCuda) {
    add("VRAM", &Machine::Gpu::bandwidth, false);
    add("tensor cores", &Machine::Gpu::flops, true);
  }
  add("link", &Machine::Gpu::link, false);
  rates.push_back({"disk", machine.disk.bandwidth});
  return rates;
}

std::string why_slow(const ModelOutline& model, const Plan& plan) {
  constexpr double kSlow = 2;  // tokens a second
  if (plan.predicted.decode >= kSlow) return {};
  if (plan.experts_on_disk > 0)
    return fmt::format("{} of its experts are read from disk", format_bytes(plan.experts_on_disk));
  if (!plan.has_gpu()) return "the CPU does all the work";
  const uint64_t experts = model.expert_bytes() - plan.experts_in_vram();
  if (experts + plan.dense_in_ram() == 0) return "the GPU is slow for its size";
  return fmt::format("{} of its weights are in RAM", format_bytes(experts + plan.dense_in_ram()));
}

std::string describe_decode(const Plan::Speeds& speeds) {
  std::string text = fmt::format("about {} tokens a second", format_speed(speeds.decode));
  for (const Plan::Speeds::AtDepth& depth : speeds.depths) {
    text += fmt::format("{} {} at {}{}", &depth == &speeds.depths.back() ? " and" : ",", format_speed(depth.decode),
                        depth.tokens, &depth == &speeds.depths.front() ? " tokens" : "");
  }
  return text;
}

}  // namespace moraine
