#include "engine/engine.h"

#include "core/check.h"
#include "core/log.h"
#include "core/units.h"
#include "engine/advice/measure_limits.h"
#include "engine/loaded_model.h"
#include "engine/loading.h"
#include "engine/model_text.h"
#include "engine/plan/prediction.h"
#include "engine/plan/scratch.h"
#include "engine/sampling_defaults.h"
#include "engine/speculate/drafter_file.h"

namespace moraine {
namespace {

void check_token(TokenId token, int vocabulary, std::string_view field) {
  if (token < 0 || token >= vocabulary)
    bad_input("{} holds the token id {}, expected 0 to {}", field, token, vocabulary - 1);
}

}  // namespace

// The members are in this order so that all that the headers can refuse is refused before any weight is read.
struct Engine::Parts {
  Parts(Config settings, EmulatorFactory emulator)
      : config(std::move(settings)),
        model(config.model.path),
        drafter(open_drafter(model, config)),
        outline(outline_of(model, drafter.get())),
        text(model, config.model.chat_template),
        sampling(sampling_defaults(config.sampling, model.files.metadata())),
        devices(config, scope_of(model, config, drafter.get()), std::move(emulator)) {
    // For a small model, measuring the bandwidths would take more time and memory than loading does.
    if (outline.dense_bytes + outline.expert_bytes() >= 2 * kGiB) {
      devices.learn_host_rate();
      devices.learn_disk_rate(model.files);
    }
    devices.learn_decode_rate(outline);
    plan_and_load(outline, devices, config, [&](const Plan& plan, KeptCopies& kept) {
      loaded.emplace(model, drafter.get(), devices, config, plan, kept);
    });

    const Plan& plan = loaded->plan;
    info = {.model_name = config.model.name.value_or(model.files.name()),
            .architecture = model.architecture,
            .device = plan.choice.kind,
            .device_name = plan.has_gpu() ? devices.backend(plan.choice.number(0)).info().name : devices.processor(),
            .isa = std::string(devices.kernels().isa),
            .expert_mode = name(loaded->host_mode().value_or(HostMode::kPinned)),
            .disk_io = loaded->disk ? std::string(loaded->disk->io()) : "none",
            .drafter = plan.speculation.drafter,
            .threads = devices.team().size(),
            .context = plan.kv.context,
            .vocabulary = plan.limits.vocabulary,
            .parallel = plan.kv.slots,
            .queue_limit = LoadedModel::kQueueLimit,
            .request_bytes = client_room(plan).request_bytes,
            .connections = client_room(plan).connections,
            .facts = facts_of(model),
            .sampling = sampling};
    for (const Plan::Budget& gpu : plan.gpus) info.vram_bytes += gpu.used();
  }

  Config config;
  ModelFile model;
  std::unique_ptr<ModelFile> drafter;
  ModelOutline outline;
  ModelText text;
  SamplingSettings sampling;
  Devices devices;
  EngineInfo info;
  std::optional<LoadedModel> loaded;
};

Engine::Engine(const Config& config, EmulatorFactory emulator)
    : parts_(std::make_unique<Parts>(config, std::move(emulator))) {
  const EngineInfo& loaded = info();
  log::info("loaded {} on {} ({}): {} {} threads, a context of {} tokens, {} sequences at once",
            quote(loaded.model_name), name(loaded.device), loaded.device_name, loaded.threads, loaded.isa,
            loaded.context, loaded.parallel);
}

Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return parts_->info; }
const ModelText& Engine::text() const { return parts_->text; }
const Tokenizer& Engine::tokenizer() const { return parts_->text.tokenizer(); }
const ChatTemplate& Engine::chat_template() const { return parts_->text.chat_template(); }

EngineStatus Engine::status() const {
  const LoadedModel& loaded = *parts_->loaded;
  const StepLoop::Counts counts = loaded.loop.counts();
  ExpertCounts experts = counts.experts;
  experts.gpu_hits.resize(loaded.plan.gpus.size());
  // A working pool is scratch, not a tier, so what it holds is not reported.
  const auto tier = [&](Tier which, int blocks) {
    const size_t bytes = loaded.plan.format.bytes();
    return EngineStatus::Tier{blocks * bytes, std::min(counts.blocks[which], blocks) * bytes, counts.hit_tokens[which]};
  };
  EngineStatus::Tier disk = tier(kDiskTier, loaded.plan.kv.disk_blocks);
  disk.capacity = loaded.plan.disk.kv;
  const Profiler::Totals totals = loaded.profiler.totals();
  Balance all = totals.idle;
  (all += totals.prefill) += totals.decode;
  return {.kv_vram = tier(kDeviceTier, loaded.plan.kv.vram_blocks),
          .kv_host = tier(kHostTier, loaded.plan.kv.host_blocks),
          .kv_disk = disk,
          .borrowed_vram = counts.borrowed_blocks * loaded.plan.format.bytes(),
          .experts = std::move(experts),
          .requests = counts.requests,
          .prefill = totals.prefill,
          .decode = totals.decode,
          .all = all,
          .prompts = loaded.loop.prompts(),
          .running = counts.running,
          .queued = counts.queued,
          .fault = counts.fault,
          .device_lost = counts.device_lost};
}

EngineStatus Engine::settled_status() {
  parts_->loaded->loop.run_between_steps([] {});
  return status();
}

void Engine::on_device_lost(std::function<void()> listener) {
  parts_->loaded->loop.on_device_lost(std::move(listener));
}

CancelFlag Engine::submit(GenerationRequest request, GenerationSink sink) {
  if (request.prompt.empty()) bad_input("the prompt is empty");
  check_fits(request.prompt, info().context);
  for (const TokenId token : request.prompt) check_token(token, info().vocabulary, "prompt");
  for (const auto& [token, bias] : request.sampling.logit_bias) check_token(token, info().vocabulary, "logit_bias");
  for (const TokenId token : request.sampling.banned_tokens) check_token(token, info().vocabulary, "banned_tokens");
  for (const TokenId token : request.sampling.allowed_tokens) check_token(token, info().vocabulary, "allowed_tokens");
  for (const TokenId token : request.stop_tokens) check_token(token, info().vocabulary, "stop_tokens");
  const int room = info().context - static_cast<int>(request.prompt.size());
  request.max_tokens = std::clamp(request.max_tokens.value_or(room), 0, room);

  auto sequence = std::make_unique<Sequence>(std::move(request), std::move(sink), tokenizer(),
                                             parts_->model.model->shape().pooling);
  CancelFlag cancel = sequence->cancel_flag();
  parts_->loaded->loop.submit(std::move(sequence));
  return cancel;
}

void Engine::check_each_step(std::function<void(const Error&)> on_broken) {
  LoadedModel& loaded = *parts_->loaded;
  loaded.loop.after_each_turn([&loaded, report = std::move(on_broken)] {
    try {
      loaded.loop.check_invariants();
      for (const LoadedModel::OnDevice& partition : loaded.partitions) partition.experts->check_invariants();
    } catch (const Error& error) {
      report(error);
    }
  });
}

void Engine::wrap_drafter(const std::function<Drafter&(Drafter&)>& wrap) {
  LoadedModel& loaded = *parts_->loaded;
  MORAINE_CHECK(loaded.speculator != nullptr, "speculation is off");
  loaded.loop.run_between_steps([&] { loaded.speculator->wrap_drafter(wrap); });
}

MachineLimits Engine::measure_limits(const std::vector<int>& prompt_lengths, int depth) {
  Parts& parts = *parts_;
  LoadedModel& loaded = *parts.loaded;
  MachineLimits limits;
  loaded.loop.run_between_steps([&] {
    limits.host_bandwidth = parts.devices.measure_host_rate();
    if (loaded.plan.has_gpu()) limits.link_bandwidth = loaded.runner.measure_link();
  });
  const auto speed = [&](int tokens) {
    const double bytes = host_traffic(parts.outline, loaded.plan, tokens);
    const bool by_link = is_link_bound(parts.outline, loaded.plan, tokens);
    const double rate = by_link ? limits.link_bandwidth.value() : limits.host_bandwidth;
    return bytes > 0 ? std::optional(tokens * rate / bytes) : std::nullopt;
  };
  const int64_t on_host = depth - int64_t{loaded.plan.kv.device_blocks()} * loaded.plan.format.tokens();
  const auto kv = static_cast<double>(std::max<int64_t>(on_host, 0) * loaded.plan.kv_bytes_per_token());
  const double seconds =
      std::max((host_traffic(parts.outline, loaded.plan, 1) + kv) / limits.host_bandwidth,
               limits.link_bandwidth && !loaded.kv.devices.back().host_attention ? kv / *limits.link_bandwidth : 0);
  if (seconds > 0) limits.decode_tps = 1 / seconds;
  std::ranges::transform(prompt_lengths, std::back_inserter(limits.prefill_tps), speed);
  return limits;
}

Profile Engine::profile(const std::function<void()>& work) {
  Parts& parts = *parts_;
  LoadedModel& loaded = *parts.loaded;
  Profile profile{parts.outline, parts.devices.machine(), parts.config, loaded.plan};
  const auto record_graphs = [&] {
    if (loaded.plan.choice.kind == DeviceKind::kCuda) loaded.runner.record_all();
  };
  loaded.loop.run_between_steps([&] { loaded.profiler.begin_capture(record_graphs); });
  const uint64_t read_before = process_read_bytes();
  // The capture must end even if `work` throws, so the failure waits until then.
  const std::exception_ptr failure = first_failure({work});
  loaded.loop.run_between_steps([&] {
    profile.capture = loaded.profiler.end_capture();
    if (failure) std::rethrow_exception(failure);
    const Balance &prefill = profile.capture.prefill.balance, &decode = profile.capture.decode.balance;
    if (prefill.steps + decode.steps == 0) bad_input("nothing ran, so there is nothing to profile");
    if (loaded.host_mode() == HostMode::kMmap) {
      const uint64_t read = process_read_bytes() - read_before;
      profile.faulted_bytes = read - std::min(read, prefill.disk_read_bytes() + decode.disk_read_bytes());
    }
    if (spilled_kv_bytes(decode.bytes) > 0) {
      profile.unspilled_step =
          loaded.profiler.time_typical([&] { loaded.runner.probe_attention(static_cast<int>(profile.kv_tokens())); });
    }
    moraine::measure_limits(profile, parts.devices, parts.model.files, [&] { return loaded.runner.measure_link(); });
  });
  return profile;
}

}  // namespace moraine
