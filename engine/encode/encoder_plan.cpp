#include "engine/encode/encoder_plan.h"

#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "engine/encode/encoder_runner.h"

namespace moraine {
namespace {

// The CPU's products gain nothing from more tokens, and its caches hold the activations of so many.
constexpr int kCpuBatchRows = 512, kGpuBatchRows = 4096;

std::string shortfall(const Plan::Budget& budget, std::string_view memory) {
  return fmt::format("the model needs {} of {} (weights {}, scratch {}), but only {} is available",
                     format_bytes(budget.used()), memory, format_bytes(budget.dense), format_bytes(budget.scratch),
                     format_bytes(budget.capacity));
}

// The plan may exceed its budgets. Beside other models, the memory for requests is theirs, and so is most of the
// driver's reserve, since an encoder records no graphs.
EncoderPlan size_for(DeviceChoice choice, const EncoderFile& file, const Machine& machine, const Config& config) {
  const EncoderModel& encoder = *file.encoder;
  EncoderPlan plan{.choice = std::move(choice),
                   .context = config.model.context.value_or(encoder.shape().trained_context)};
  const DeviceKind device = plan.choice.kind;
  plan.batch_rows = device == DeviceKind::kCuda ? kGpuBatchRows : kCpuBatchRows;
  plan.limits = EncoderRunner::limits_for(encoder, std::max(plan.context, plan.batch_rows));

  const uint64_t ram = machine.host.memory;
  const int threads = config.cpu.threads.value_or(machine.host.cores);
  plan.clients = least_client_room(ram);
  const bool is_alone = machine.company.taken.host == 0;
  const uint64_t shared = process_bytes(ram, threads, device) + (is_alone ? plan.clients.request_bytes : 0);
  plan.host = {.capacity = ram,
               .scratch = shared + header_bytes(encoder.shape().vocabulary) + EncoderRunner::host_bytes(plan.limits)};

  Plan::Budget& holder = plan.has_gpu() ? plan.gpu : plan.host;
  holder.dense = file.weights.dense_bytes();
  holder.scratch += EncoderRunner::device_bytes(encoder, plan.limits);
  if (plan.has_gpu()) {
    Machine::Gpu& gpu = plan.choice.gpus.front();
    if (machine.company.taken.on_gpu(plan.choice.number(0)) > 0) gpu.driver_reserve /= 4;
    plan.gpu.capacity = gpu.memory;
    plan.gpu.scratch += gpu.workspace_bytes(plan.limits) + gpu.driver_reserve;
    plan.fit.footprint.gpus[plan.choice.number(0)] = footprint_on(gpu, plan.gpu.used(), device);
    if (machine.host.is_unified) plan.host.capacity -= std::min(ram, plan.gpu.used());
  } else {
    plan.host.scratch += cpu::workspace_bytes(plan.limits, threads);
  }
  plan.fit.footprint.host = plan.host.used() - shared;
  plan.fit.context = plan.context;
  return plan;
}

}  // namespace

EncoderPlan plan_encoder(const EncoderFile& file, const Machine& machine, const Config& config) {
  if (const int trained = file.encoder->shape().trained_context; config.model.context > trained) {
    bad_input("the context is set to {}, but this encoder takes at most {} tokens", *config.model.context, trained);
  }
  EncoderPlan plan = size_for(choose_device(machine, config), file, machine, config);
  if (const Plan::Budget gpu = plan.gpu; gpu.used() > gpu.capacity) {
    plan = size_for({}, file, machine, config);
    plan.fit.falls_back = true;
    plan.warning = shortfall(gpu, "VRAM") + (machine.company.taken.vram() > 0 ? " beside the other models" : "") +
                   ", so it runs on the CPU";
  }
  if (plan.host.used() > plan.host.capacity) throw DoesNotFit(shortfall(plan.host, "RAM"), {});
  return plan;
}

std::vector<std::string> describe(const EncoderPlan& plan) {
  const auto line = [](std::string_view name, const Plan::Budget& budget) {
    return fmt::format("{}: {} of {} (weights {}, scratch {})", name, format_bytes(budget.used()),
                       format_bytes(budget.capacity), format_bytes(budget.dense), format_bytes(budget.scratch));
  };
  std::vector<std::string> lines;
  if (plan.has_gpu()) lines.push_back(line(plan.choice.label(0), plan.gpu));
  lines.push_back(line("host", plan.host));
  lines.push_back(fmt::format("inputs: up to {} tokens each, in batches of {}", plan.context, plan.batch_rows));
  return lines;
}

}  // namespace moraine
