#include "engine/decoder_hosting.h"

#include "core/check.h"
#include "core/units.h"
#include "engine/advice/measure_limits.h"
#include "engine/plan/placement.h"
#include "engine/plan/prediction.h"
#include "engine/plan/scratch.h"
#include "engine/sampling_defaults.h"
#include "engine/speculate/drafter_file.h"

namespace moraine {

DecoderHosting::DecoderHosting(Config config)
    : config_(std::move(config)),
      model_(config_.model.path),
      drafter_(open_drafter(model_, config_)),
      outline_(outline_of(model_, drafter_.get())),
      text_(model_, config_.model.chat_template),
      sampling_(sampling_defaults(config_.sampling, model_.files.metadata())) {}

EngineInfo DecoderHosting::describe() const {
  return {.model_name = config_.model.name.value_or(model_.files.name()),
          .architecture = model_.architecture,
          .context = planned_context(outline_, config_),
          .vocabulary = outline_.shape.vocabulary,
          .queue_limit = LoadedModel::kQueueLimit,
          .facts = facts_of(model_.files, outline_.shape),
          .sampling = sampling_};
}

Fit DecoderHosting::fit(const Machine& machine) const { return fit_of(make_bare_plan(outline_, machine, config_)); }

Footprint DecoderHosting::load(Devices& devices, EngineInfo& info) {
  devices_ = &devices;
  // For a small model, measuring the bandwidths would take more time and memory than loading does.
  if (outline_.dense_bytes + outline_.expert_bytes() >= 2 * kGiB) {
    devices.learn_host_rate();
    devices.learn_disk_rate(model_.files);
  }
  devices.learn_decode_rate(outline_);
  plan_and_load(outline_, devices, config_, [&](const Plan& plan, KeptCopies& kept) {
    loaded_.emplace(model_, drafter_.get(), devices, config_, plan, kept);
  });

  const LoadedModel& loaded = loaded_.value();
  const Plan& plan = loaded.plan;
  info.device = plan.choice.kind;
  if (plan.has_gpu()) info.device_name = devices.backend(plan.choice.number(0)).info().name;
  info.expert_mode = name(loaded.host_mode().value_or(HostMode::kPinned));
  info.disk_io = loaded.disk ? std::string(loaded.disk->io()) : "none";
  info.drafter = plan.speculation.drafter;
  info.context = plan.kv.context;
  info.parallel = plan.kv.slots;
  for (const Plan::Budget& gpu : plan.gpus) info.vram_bytes += gpu.used();
  info.request_bytes = client_room(plan).request_bytes;
  info.connections = client_room(plan).connections;
  return fit_of(plan).footprint;
}

EngineStatus DecoderHosting::status() const {
  const LoadedModel& loaded = loaded_.value();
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

CancelFlag DecoderHosting::submit(GenerationRequest request, GenerationSink sink) {
  LoadedModel& loaded = loaded_.value();
  check_fits(request.prompt, loaded.plan.kv.context);
  const int room = loaded.plan.kv.context - static_cast<int>(request.prompt.size());
  request.max_tokens = std::clamp(request.max_tokens.value_or(room), 0, room);

  auto sequence =
      std::make_unique<Sequence>(std::move(request), std::move(sink), text_.tokenizer(), outline_.shape.pooling);
  CancelFlag cancel = sequence->cancel_flag();
  loaded.loop.submit(std::move(sequence));
  return cancel;
}

void DecoderHosting::check_each_step(std::function<void(const Error&)> on_broken) {
  LoadedModel& loaded = loaded_.value();
  loaded.loop.after_each_turn([&loaded, report = std::move(on_broken)] {
    try {
      loaded.loop.check_invariants();
      for (const LoadedModel::OnDevice& partition : loaded.partitions) partition.experts->check_invariants();
    } catch (const Error& error) {
      report(error);
    }
  });
}

void DecoderHosting::wrap_drafter(const std::function<Drafter&(Drafter&)>& wrap) {
  LoadedModel& loaded = loaded_.value();
  MORAINE_CHECK(loaded.speculator != nullptr, "speculation is off");
  loaded.loop.run_between_steps([&] { loaded.speculator->wrap_drafter(wrap); });
}

MachineLimits DecoderHosting::measure_limits(const std::vector<int>& prompt_lengths, int depth) {
  LoadedModel& loaded = loaded_.value();
  MachineLimits limits;
  loaded.loop.run_between_steps([&] {
    limits.host_bandwidth = devices_->measure_host_rate();
    if (loaded.plan.has_gpu()) limits.link_bandwidth = loaded.runner.measure_link();
  });
  const auto speed = [&](int tokens) {
    const double bytes = host_traffic(outline_, loaded.plan, tokens);
    const bool by_link = is_link_bound(outline_, loaded.plan, tokens);
    const double rate = by_link ? limits.link_bandwidth.value() : limits.host_bandwidth;
    return bytes > 0 ? std::optional(tokens * rate / bytes) : std::nullopt;
  };
  const int64_t on_host = depth - int64_t{loaded.plan.kv.device_blocks()} * loaded.plan.format.tokens();
  const auto kv = static_cast<double>(std::max<int64_t>(on_host, 0) * loaded.plan.kv_bytes_per_token());
  const double seconds =
      std::max((host_traffic(outline_, loaded.plan, 1) + kv) / limits.host_bandwidth,
               limits.link_bandwidth && !loaded.kv.devices.back().host_attention ? kv / *limits.link_bandwidth : 0);
  if (seconds > 0) limits.decode_tps = 1 / seconds;
  std::ranges::transform(prompt_lengths, std::back_inserter(limits.prefill_tps), speed);
  return limits;
}

Profile DecoderHosting::profile(const std::function<void()>& work) {
  LoadedModel& loaded = loaded_.value();
  Profile profile{outline_, devices_->machine(), config_, loaded.plan};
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
    moraine::measure_limits(profile, *devices_, model_.files, [&] { return loaded.runner.measure_link(); });
  });
  return profile;
}

}  // namespace moraine
