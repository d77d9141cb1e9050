#include "engine/loaded_model.h"

#include "core/log.h"
#include "core/progress.h"
#include "core/units.h"
#include "engine/kv_root.h"
#include "io/file/file_change.h"
#include "io/file/user_folders.h"

namespace moraine {
namespace {

// ScheduleLimits::busy_rows. Where experts are streamed over PCIe, a prefill chunk of 128 tokens already needs them
// all, and one of 1,024 takes not much longer. Without passes, that is what a prompt gets beside a decoder.
int busy_rows(const Plan& plan) {
  return plan.choice.kind == DeviceKind::kCuda && plan.experts.piece_bytes > 0 && plan.limits.pass_rows == 0 ? 1024
                                                                                                             : 128;
}

ScheduleLimits schedule_limits(const Plan& plan) {
  return {.slots = plan.kv.slots,
          .blocks = plan.kv.primary_blocks(),
          .block_tokens = plan.format.tokens(),
          .rows = plan.limits.rows,
          .busy_rows = busy_rows(plan),
          .all_blocks = static_cast<int>(plan.kv.longest_context(plan.format) / plan.format.tokens()),
          .pass_rows = plan.limits.pass_rows,
          .overlaps_masks = plan.device.has_value()};
}

// The RAM that the store's index takes for `blocks` more blocks on disk.
uint64_t index_bytes(const Plan& plan, int blocks) {
  KvSizes larger = plan.kv;
  larger.disk_blocks += blocks;
  return larger.host_scratch(plan.format) - plan.kv.host_scratch(plan.format);
}

// The most blocks on disk whose index fits. Experts that are only mapped can spare a little of their page cache.
int most_disk_blocks(const Plan& plan) {
  constexpr uint64_t kMostExtraBlocks = 1 << 28;
  const uint64_t spare = plan.host.left() + (plan.experts.host == HostMode::kMmap ? plan.host.experts / 8 : 0);
  return plan.kv.disk_blocks + static_cast<int>(std::min(spare / index_bytes(plan, 1), kMostExtraBlocks));
}

// Null if the plan has no disk tier. With kv.disk=auto, the store may open with more slots than were planned, since it
// keeps what a run with an explicit size stored. `plan` is updated to the real size.
std::unique_ptr<DiskStore> open_disk(const ModelFile& model, Plan& plan, const Config& config, const BlockKey& root) {
  if (plan.kv.disk_blocks == 0) return nullptr;
  const DiskStore::Options options{.folder = config.kv.dir,
                                   .capacity = plan.disk.kv,
                                   .io = config.kv.io,
                                   .root = root,
                                   .model_name = model.files.name(),
                                   .automatic = config.kv.disk.kind == Size::Kind::kAuto,
                                   .most_slots = most_disk_blocks(plan)};
  std::unique_ptr<DiskStore> disk;
  try {
    disk = std::make_unique<DiskStore>(options, plan.format);
  } catch (const Error& error) {
    throw DiskUnusable(error.what());
  }
  plan.host.scratch += index_bytes(plan, disk->slots() - plan.kv.disk_blocks);
  plan.kv.disk_blocks = disk->slots();
  plan.disk.kv = DiskStore::capacity_for(disk->slots(), plan.format);
  log::info(
      "prompts and replies are kept on disk, in {} (up to {}): `--set kv.disk=0` stops that, and `moraine kv clear` "
      "removes them",
      quote(config.kv.dir.native()), format_bytes(plan.disk.kv));
  return disk;
}

std::vector<Backend*> backends_in_use(Devices& devices, const Plan& plan) {
  std::vector<Backend*> backends{&devices.backend()};
  for (const int place : plan.further_in_use()) backends.push_back(&devices.backend(place));
  return backends;
}

std::unique_ptr<RoutedExperts> reserve_experts(const ModelFile& model, Devices& devices, const Plan& plan,
                                               const BlockKey& key, Recorder& recorder) {
  const std::vector<Backend*> backends = backends_in_use(devices, plan);
  const ExpertDevices used{
      *backends.front(), {backends.begin() + 1, backends.end()}, devices.team(), devices.kernels(), recorder};
  return RoutedExperts::reserve(model.weights.expert_layers(), plan.experts, used, plan.limits,
                                cache_folder() / "experts" / key.hex());
}

}  // namespace

LoadedModel::LoadedModel(ModelFile& model, ModelFile* drafter_file, Devices& devices, const Config& config,
                         Plan planned, KeptCopy& kept)
    : plan(std::move(planned)),
      key(model_key(model.files)),
      root(kv_root(key, model.model->shape().kv_revision, plan.format)),
      disk(open_disk(model, plan, config, root)),
      recorder(devices.backend(), static_cast<int>(model.weights.expert_layers().size()), plan.limits),
      profiler(recorder, model.model->shape().layers, model.weights.expert_layers()),
      kv(devices.backend(), plan.format, plan.kv, root, disk.get(), recorder, {devices.team(), devices.kernels()},
         plan.limits),
      experts(reserve_experts(model, devices, plan, key, recorder)),
      runner(devices.backend(), *model.model, *experts, kv.view, recorder, plan.limits,
             {plan.kv.slots, plan.speculation.most_drafts}),
      speculator(make_speculator(drafter_file, devices, config)),
      loop(runner, backends_in_use(devices, plan), kv.store, speculator.get(), recorder, profiler,
           schedule_limits(plan), kQueueLimit) {
  devices.backend().reserve(plan.workspace_limits());
  read_weights(model, devices.backend(), kept);
  if (drafter) drafter->load();
  loop.run_between_steps([&] { warm_up(devices); });
}

std::unique_ptr<Speculator> LoadedModel::make_speculator(ModelFile* drafter_file, Devices& devices,
                                                         const Config& config) {
  const Plan::Speculation& planned = plan.speculation;
  if (planned.drafter == DrafterKind::kOff) return nullptr;
  Drafter* source = nullptr;
  if (planned.sizes) {
    source =
        &drafter.emplace(*drafter_file, *planned.sizes, devices.backend(), devices.team(), devices.kernels(), runner);
  } else {
    source = &lookup.emplace(plan.kv.slots, plan.kv.context);
  }
  return std::make_unique<Speculator>(*source, DraftPolicy(planned.costs, config.speculation.tokens),
                                      plan.limits.sequences, planned.most_drafts, recorder);
}

// The dense weights take the last of the VRAM.
void LoadedModel::read_weights(ModelFile& model, Backend& backend, KeptCopy& kept) {
  const uint64_t expert_bytes = kept ? 0 : RoutedExperts::load_bytes(model.weights.expert_layers(), plan.experts);
  const LoadProgress progress("loading", model.weights.dense_bytes() + expert_bytes + plan.host.table);
  dense = model.weights.load(backend);
  experts->load(&kept);
  if (plan.host.table > 0) runner.load_table();
  for (const Gguf& shard : model.files.shards()) check_unchanged(*shard.file);
}

// Runs on the step thread. A GPU runs its largest prefill chunk and captures every CUDA graph now, so that whatever its
// libraries allocate on first use is allocated before serving.
void LoadedModel::warm_up(Devices& devices) {
  if (!plan.device) devices.team().lead();
  const bool cuda = plan.choice.kind == DeviceKind::kCuda;
  const int room = std::min(plan.kv.context, plan.kv.primary_blocks() * plan.format.tokens());
  const std::vector<TokenId> tokens(cuda ? std::min(plan.limits.rows, room) : 1);
  std::vector<Place> blocks(plan.format.blocks_for(static_cast<int>(tokens.size())));  // The store has none in use yet.
  for (int slot = 0; slot < std::ssize(blocks); ++slot) blocks[slot] = {plan.kv.primary_tier(), slot};
  if (cuda) {
    runner.rehearse({.tokens = tokens, .text = tokens, .blocks = blocks, .draws = {Draw{}}});
    runner.record_all();
  }
  runner.run(std::array{Chunk{
      .tokens = {tokens.data(), 1}, .text = {tokens.data(), 1}, .blocks = {blocks.data(), 1}, .draws = {Draw{}}}});
  if (drafter) drafter->warm_up();
  devices.learn_link_rate([&] { return runner.measure_link(); });
  if (plan.device) experts->start_learning(devices.link_rate());
  if (kv.host_attention) {
    AttentionPaces paces = plan.attention;
    paces.link *= plan.experts.paces.link / devices.link_rate();
    kv.host_attention->start_sharing(paces);
  }
  profiler.start(plan.device ? devices.link_rate() : 0);
}

}  // namespace moraine
