#include "app/cli/plan_table.h"

#include <cmath>

#include "app/cli/wrap.h"
#include "core/units.h"
#include "engine/plan/drafting.h"
#include "engine/plan/report.h"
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

std::string gpu_title(const Plan& plan, int place) {
  std::string label = plan.choice.label(place);
  return label.starts_with("device") ? label.replace(0, 1, "D") : label;
}

std::vector<Tier> tiers_of(const Plan& plan, const Config& config) {
  std::vector<Tier> tiers;
  for (const int place : plan.gpus_in_use())
    tiers.push_back({gpu_title(plan, place), shown_budget(plan, place, config)});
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

std::string describe_rates(const Machine& machine, const Plan& plan) {
  std::string text;
  for (const auto& [what, rate, is_flops] : rates_behind(machine, plan)) {
    const std::string value =
        is_flops ? fmt::format("{} TFLOPS", format_speed(rate.value / 1e12)) : format_rate(rate.value);
    text += fmt::format("{}{} {} ({})", text.empty() ? "" : ", ", what, value, name(rate.source));
  }
  return text;
}

std::string describe_device(const Machine& machine, const Plan& plan) {
  std::string cpu = fmt::format("{} ({})", format_count(plan.threads, "CPU thread"), machine.host.isa);
  if (!plan.has_gpu()) return cpu;
  const std::string& name = plan.choice.gpus.front().name;
  const size_t secondary = plan.secondary_gpus().size();
  const std::string gpus = plan.partitions.size() > 1 ? fmt::format("{} GPUs", plan.partitions.size())
                           : name.empty()             ? "a GPU"
                                                      : name;
  return fmt::format("{}{} and {}", gpus, secondary == 0 ? "" : fmt::format(", {} more for experts", secondary), cpu);
}

std::string describe_layers(const Plan& plan) {
  std::string text;
  for (const Plan::Partition& partition : plan.partitions) {
    const LayerRun& layers = partition.layers;
    const std::string last = layers.layers() > 1 ? fmt::format(" to {}", layers.end.layer - 1) : "";
    text += fmt::format("{}{}{} on {}", text.empty() ? "" : ", ", layers.first.layer, last,
                        plan.choice.label(partition.place));
  }
  return text;
}

std::string describe_experts(const ModelOutline& model, const Plan& plan, const Config& config) {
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
  add(in_vram, plan.kv.borrowed_blocks > 0 ? "are in VRAM while texts are short" : "are in VRAM");
  add(model.expert_bytes() - in_vram - plan.experts_on_disk,
      fmt::format("are in RAM ({})", name(plan.host_mode().value_or(HostMode::kPinned))));
  add(plan.experts_on_disk, fmt::format("({}) are read from the model file", format_bytes(plan.experts_on_disk)));
  const auto has_lent = [&](int place) { return shown_budget(plan, place, config).experts < plan.gpus[place].experts; };
  return std::ranges::any_of(plan.gpus_in_use(), has_lent) ? text + "; the table is for a full context" : text;
}

std::string describe_table(const HostTable& table, const Plan& plan) {
  return fmt::format(
      "{} of embeddings, of which a token needs {}, {}", format_bytes(table.bytes()),
      format_count(table.rows_per_token(), "row"),
      plan.host.table > 0 ? "are in RAM" : "are read from the model file, since RAM is not spare for them");
}

std::string describe_prefill(const Plan::Speeds& speeds) {
  return fmt::format("about {} tokens a second for a prompt of {}; the first token after one of {} comes in {}",
                     format_speed(speeds.prefill), speeds.prompt, speeds.long_prompt,
                     format_wait(speeds.first_token_seconds));
}

std::string headline(const ModelFile& file, const PlanInputs& in, const Plan& plan) {
  const uint64_t bytes = in.model.dense_bytes + in.model.expert_bytes() + in.model.shape.table.bytes();
  const std::string what = fmt::format("{} ({}, {}) on {}", quote(file.files.name()), file.architecture,
                                       format_bytes(bytes), describe_device(in.machine, plan));
  const std::string cause = why_slow(in.model, plan);
  if (cause.empty()) return fmt::format("It fits: {}.\n\n", what);
  return wrap("It is slow: ", fmt::format("about {} tokens a second, since {}. That is for {}.",
                                          format_speed(plan.predicted.decode), cause, what)) +
         '\n';
}

}  // namespace

std::string plan_table(const ModelFile& file, const PlanInputs& inputs, const Plan& plan) {
  const auto& [model, machine, config] = inputs;
  std::string text = headline(file, inputs, plan);
  const std::vector<Tier> tiers = tiers_of(plan, config);
  text += table(tiers) + '\n';
  for (const Tier& tier : tiers) text += bar(tier);
  text += '\n';

  const auto line = [&](std::string_view label, const std::string& content) {
    text += wrap(fmt::format("{:<9}", label), content);
  };
  if (machine.host.is_unified && plan.has_gpu()) {
    line("Memory", fmt::format("VRAM and RAM are one pool of {}, divided as above", format_bytes(machine.host.memory)));
  }
  if (plan.partitions.size() > 1) line("Layers", describe_layers(plan));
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
  if (!model.layers.empty()) line("Experts", describe_experts(model, plan, config));
  if (model.shape.table.bytes() > 0) line("Table", describe_table(model.shape.table, plan));
  line("Speed", "decode at " + describe_decode(plan.predicted) +
                    (plan.choice.kind != DeviceKind::kCuda ? "" : "; the GPU's own part is an estimate"));
  line("Prefill", describe_prefill(plan.predicted));
  line("Drafts", describe_speculation(plan));
  line("Rates", describe_rates(machine, plan));
  for (const std::string& warning : plan.warnings) line("Warning", warning);
  for (const std::string& note : plan.notes) line("Note", note);
  return text;
}

}  // namespace moraine::cli
