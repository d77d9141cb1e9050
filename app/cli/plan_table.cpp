#include "app/cli/plan_table.h"

#include <cmath>

#include "app/cli/wrap.h"
#include "core/units.h"
#include "engine/plan/drafting.h"
#include "engine/plan/scratch.h"

namespace moraine::cli {
namespace {

struct Tier {
  std::string name;
  Plan::Budget budget;
};

// A row of the table, and a stretch of each bar.
struct Part {
  char mark;
  const char* name;
  uint64_t Plan::Budget::* bytes;
};

constexpr std::array kParts = {
    Part{'D', "dense weights", &Plan::Budget::dense}, Part{'E', "experts", &Plan::Budget::experts},
    Part{'T', "lookup table", &Plan::Budget::table},  Part{'G', "drafter", &Plan::Budget::drafter},
    Part{'K', "KV cache", &Plan::Budget::kv},         Part{'S', "scratch", &Plan::Budget::scratch}};

std::vector<Tier> tiers_of(const Plan& plan) {
  std::vector<Tier> tiers;
  const auto add = [&](int place, const Plan::Budget& budget) {
    const int ordinal = plan.choice.gpus[place].ordinal;
    tiers.push_back({ordinal >= 0 ? fmt::format("GPU {}", ordinal)
                     : place == 0 ? "Device"
                                  : fmt::format("Device {}", place + 1),
                     budget});
  };
  if (plan.device) add(0, *plan.device);
  for (const int place : plan.further_in_use()) add(place, plan.further[place - 1]);
  tiers.push_back({"RAM", plan.host});
  tiers.push_back({"Disk", plan.disk});
  return tiers;
}

std::string table(const std::vector<Tier>& tiers) {
  std::string text;
  const auto row = [&](std::string_view label, const auto& cell) {
    text += fmt::format("{:<17}", label);
    for (const Tier& tier : tiers) text += fmt::format("{:>12}", cell(tier));
    text += '\n';
  };
  const auto amount = [](uint64_t bytes) { return bytes == 0 ? "-" : format_bytes(bytes); };
  row("", [](const Tier& tier) { return tier.name; });
  for (const Part& part : kParts) {
    const bool is_optional = part.bytes == &Plan::Budget::table || part.bytes == &Plan::Budget::drafter;
    if (is_optional && std::ranges::none_of(tiers, [&](const Tier& tier) { return tier.budget.*part.bytes > 0; }))
      continue;
    row(fmt::format("{} {}", part.mark, part.name), [&](const Tier& tier) { return amount(tier.budget.*part.bytes); });
  }
  row("  total", [&](const Tier& tier) { return amount(tier.budget.used()); });
  row("  available", [&](const Tier& tier) { return amount(tier.budget.capacity); });
  return text;
}

// A part that is there at all gets a mark, at the expense of the longest.
std::string bar(const Tier& tier) {
  constexpr int kWidth = 60;
  const auto share = [&](uint64_t bytes) {
    return static_cast<double>(bytes) / static_cast<double>(std::max<uint64_t>(tier.budget.capacity, 1));
  };
  std::array<int, kParts.size()> lengths{};
  int total = 0;
  for (size_t i = 0; i < kParts.size(); ++i) {
    const uint64_t bytes = tier.budget.*kParts[i].bytes;
    total += lengths[i] = bytes == 0 ? 0 : std::max(1, static_cast<int>(std::lround(kWidth * share(bytes))));
  }
  *std::ranges::max_element(lengths) -= std::max(total - kWidth, 0);
  std::string marks;
  for (size_t i = 0; i < kParts.size(); ++i) marks.append(lengths[i], kParts[i].mark);
  return fmt::format("{:<9}[{:.<{}}] {:3.0f}%\n", tier.name, marks, kWidth, 100 * share(tier.budget.used()));
}

std::string describe(std::string_view name, const Rate& rate) {
  const char* source = rate.source == Rate::Source::kGiven      ? "given"
                       : rate.source == Rate::Source::kMeasured ? "measured"
                                                                : "assumed";
  return fmt::format("{} {} ({})", name, format_rate(rate.value), source);
}

std::string describe_device(const Machine& machine, const Plan& plan) {
  std::string cpu = fmt::format("{} ({})", format_count(plan.threads, "CPU thread"), machine.host.isa);
  if (!plan.device) return cpu;
  const std::string& name = plan.choice.gpus.front().name;
  const size_t further = plan.further_in_use().size();
  return fmt::format("{}{} and {}", name.empty() ? "a GPU" : name,
                     further == 0 ? "" : fmt::format(", {} more for experts", further), cpu);
}

std::string describe_experts(const ModelOutline& model, const Plan& plan) {
  const auto percent = [&](uint64_t bytes) {
    const double share = 100.0 * static_cast<double>(bytes) / static_cast<double>(model.expert_bytes());
    if (share < 1) return std::string("under 1%");
    return share > 99 && bytes < model.expert_bytes() ? "over 99%" : fmt::format("{:.0f}%", share);
  };
  const uint64_t in_vram = plan.experts_in_vram();
  std::string text;
  const auto add = [&](uint64_t bytes, const std::string& where) {
    if (bytes > 0) text += fmt::format("{}{} {}", text.empty() ? "" : ", ", percent(bytes), where);
  };
  add(in_vram, "are in VRAM");
  add(model.expert_bytes() - in_vram - plan.experts_on_disk,
      fmt::format("are in RAM ({})", name(plan.experts.host.value_or(HostMode::kPinned))));
  add(plan.experts_on_disk, fmt::format("({}) are read from the model file", format_bytes(plan.experts_on_disk)));
  return text;
}

std::string describe_table(const HostTable& table, const Plan& plan) {
  return fmt::format(
      "{} of embeddings, of which a token needs {}, {}", format_bytes(table.bytes()),
      format_count(table.rows_per_token(), "row"),
      plan.host.table > 0 ? "are in RAM" : "are read from the model file, since RAM is not spare for them");
}

std::string describe_speeds(const Plan& plan) {
  std::string text =
      fmt::format("about {} tokens a second when writing (decode), and {} when reading a prompt of {} (prefill)",
                  format_speed(plan.predicted.decode), format_speed(plan.predicted.prefill), plan.predicted.prompt);
  return text + (plan.choice.kind != DeviceKind::kCuda ? "" : "; the GPU's own part is an estimate");
}

}  // namespace

std::string plan_table(const ModelFile& file, const ModelOutline& model, const Machine& machine, const Plan& plan) {
  std::string text = fmt::format("It fits: {} ({}, {}) on {}.\n\n", quote(file.files.name()), file.architecture,
                                 format_bytes(model.dense_bytes + model.expert_bytes() + model.shape.table.bytes()),
                                 describe_device(machine, plan));
  const std::vector<Tier> tiers = tiers_of(plan);
  text += table(tiers) + '\n';
  for (const Tier& tier : tiers) text += bar(tier);
  text += '\n';

  const auto line = [&](std::string_view label, const std::string& content) {
    text += wrap(fmt::format("{:<9}", label), content);
  };
  line("Context",
       fmt::format("{} tokens, at {} of KV each; {} at once, in steps of up to {} tokens{}", plan.kv.context,
                   format_bytes(plan.kv_bytes_per_token()),
                   plan.kv.slots == 1 ? "one sequence" : fmt::format("{} sequences", plan.kv.slots), plan.limits.rows,
                   plan.limits.pass_rows > plan.limits.rows
                       ? fmt::format(", and passes of {} through the experts", plan.limits.pass_rows)
                       : ""));
  const ClientRoom clients = client_room(plan);
  line("Requests", fmt::format("share {} of the scratch in RAM, on up to {} connections",
                               format_bytes(clients.request_bytes), clients.connections));
  if (!model.layers.empty()) line("Experts", describe_experts(model, plan));
  if (model.shape.table.bytes() > 0) line("Table", describe_table(model.shape.table, plan));
  line("Speed", describe_speeds(plan));
  line("Drafts", describe_speculation(plan));
  line("Rates", describe("RAM", machine.host.bandwidth) + ", " +
                    (plan.device ? describe("link", plan.choice.gpus.front().link) + ", " : "") +
                    describe("disk", machine.disk.bandwidth));
  for (const std::string& warning : plan.warnings) line("Warning", warning);
  for (const std::string& note : plan.notes) line("Note", note);
  return text;
}

}  // namespace moraine::cli
