#include "engine/encode/encoder_hosting.h"

#include <future>

#include "core/log.h"
#include "core/progress.h"
#include "cpu/cpu_backend.h"
#include "io/file/file_change.h"

namespace moraine {

EncoderHosting::EncoderHosting(Config config)
    : config_(std::move(config)),
      file_(config_.model.path),
      text_(file_.files.metadata(), file_.encoder->shape().vocabulary),
      context_(config_.model.context.value_or(file_.encoder->shape().trained_context)) {}

SelfTestScope EncoderHosting::scope() const {
  const ModelShape& shape = file_.encoder->shape();
  return {.weight_types = weight_types_of(file_.files),
          .kv_shapes = {{.kv_heads = shape.heads, .head_size = shape.head_size}}};
}

EngineInfo EncoderHosting::describe() const {
  EngineInfo info{.model_name = config_.model.name.value_or(file_.files.name()),
                  .architecture = file_.architecture,
                  .kind = file_.encoder->ranks() ? ModelKind::kRerank : ModelKind::kEmbedding,
                  .expert_mode = "pinned",
                  .disk_io = "none",
                  .context = context_,
                  .vocabulary = file_.encoder->shape().vocabulary,
                  .queue_limit = EncoderLoop::kQueueLimit,
                  .facts = facts_of(file_.files, file_.encoder->shape())};
  info.facts.declares_pooling = info.kind == ModelKind::kEmbedding;
  return info;
}

// A card that is opened may prove to be full or faulty, and then another is the best.
EncoderPlan EncoderHosting::plan_here(Devices& devices) const {
  const Machine& machine = devices.machine();
  while (!machine.gpus.empty() && devices.open(gpu_order(machine, config_).front())) {
  }
  return plan(machine);
}

Footprint EncoderHosting::load(Devices& devices, EngineInfo& info) {
  const EncoderPlan planned = plan_here(devices);
  for (const std::string& line : moraine::describe(planned)) log::info("{}", line);
  if (planned.fit.falls_back) log::warning("{}: {}", quote(info.model_name), planned.warning);
  if (!planned.has_gpu()) cpu_ = cpu::make_backend(devices.team(), devices.kernels());
  Backend& backend = cpu_ ? *cpu_ : devices.backend(planned.choice.number(0));
  StepThread& steps = devices.runtime().steps();
  try {
    backend.reserve(planned.limits);
    const LoadProgress progress("loading", file_.weights.dense_bytes());
    weights_.emplace(file_.weights, backend);
    for (const Gguf& shard : file_.files.shards()) check_unchanged(*shard.file);
    if (!planned.has_gpu()) steps.run_between_steps([&] { devices.team().lead(); });
    loop_.emplace(steps, *file_.encoder, backend, planned.limits, planned.batch_rows);
    warm_up(planned.choice.kind == DeviceKind::kCuda ? context_ : 1);
  } catch (...) {
    unload();
    throw;
  }

  info.device = planned.choice.kind;
  if (planned.has_gpu()) info.device_name = backend.info().name;
  info.parallel = planned.limits.sequences;
  info.vram_bytes = planned.gpu.used();
  info.request_bytes = planned.clients.request_bytes;
  info.connections = planned.clients.connections;
  return planned.fit.footprint;
}

// So that what a GPU's libraries allocate on first use is allocated before serving.
void EncoderHosting::warm_up(int tokens) {
  const auto ended = std::make_shared<std::promise<Finish>>();
  std::future<Finish> outcome = ended->get_future();
  submit({.prompt = std::vector<TokenId>(tokens), .embeds = true},
         [ended](GenerationEvent event) { ended->set_value(std::move(event.finish.value())); });
  if (const Finish finish = outcome.get(); finish.reason == FinishReason::kFailed)
    throw Error(Fault::kInternal, finish.detail);
  loop_.value().forget_counts();
}

void EncoderHosting::unload() {
  loop_.reset();
  weights_.reset();
  cpu_.reset();
}

CancelFlag EncoderHosting::submit(GenerationRequest request, GenerationSink sink) {
  if (!request.embeds) bad_input("this model is an encoder, which embeds or ranks texts and writes none");
  if (std::ssize(request.prompt) > context_) throw ContextOverflow(request.prompt.size(), context_);
  return loop_.value().submit(std::move(request), std::move(sink));
}

}  // namespace moraine
