#include "engine/loaded_model.h"

#include "core/log.h"
#include "core/progress.h"
#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "engine/kv_root.h"
#include "io/file/file_change.h"
#include "io/file/user_folders.h"

namespace moraine {
namespace {

// ScheduleLimits::busy_rows. Where experts are streamed over PCIe, a prefill chunk of 128 tokens already needs them
// all, and one of 1,024 takes not much longer. Without passes, that is what a prompt gets beside a decoder.
int busy_rows(const Plan& plan) {
  return plan.choice.kind == DeviceKind::kCuda && plan.streams_experts() && plan.limits.pass_rows == 0 ? 1024 : 128;
}

ScheduleLimits schedule_limits(const Plan& plan) {
  return {.slots = plan.kv.slots,
          .blocks = plan.kv.primary_blocks(),
          .block_tokens = plan.format.tokens(),
          .rows = plan.limits.rows,
          .busy_rows = busy_rows(plan),
          .all_blocks = static_cast<int>(plan.kv.longest_context(plan.format) / plan.format.tokens()),
          .pass_rows = plan.limits.pass_rows,
          .overlaps_masks = plan.has_gpu()};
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
  const uint64_t spare = plan.host.left() + (plan.host_mode() == HostMode::kMmap ? plan.host.experts / 8 : 0);
  return plan.kv.disk_blocks + static_cast<int>(std::min(spare / index_bytes(plan, 1), kMostExtraBlocks));
}

// Null if the plan has no disk tier. With kv.disk=auto, the store may open with more slots than were planned, since it
// keeps what a run with an explicit size stored. `plan` is updated to the real size.
std::unique_ptr<DiskStore> open_disk(const ModelFile& model, Plan& plan, const Config& config, const BlockKey& root,
                                     Runtime& runtime) {
  if (plan.kv.disk_blocks == 0) return nullptr;
  const DiskStore::Options options{.folder = config.kv.dir,
                                   .capacity = plan.disk.kv,
                                   .io = config.kv.io,
                                   .root = root,
                                   .model_name = model.files.name(),
                                   .automatic = config.kv.disk.kind == Size::Kind::kAuto,
                                   .most_slots = most_disk_blocks(plan),
                                   .shared = runtime.kv_folder()};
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

Backend& backend_at(Devices& devices, const Plan& plan, int place) {
  return devices.backend(plan.choice.number(place));
}

std::vector<Backend*> backends_at(Devices& devices, const Plan& plan, const std::vector<int>& places) {
  std::vector<Backend*> backends;
  backends.reserve(places.size());
  for (const int place : places) backends.push_back(&backend_at(devices, plan, place));
  return backends;
}

// Each run of layers remembers its own popular experts.
std::filesystem::path hot_set_file(const BlockKey& key, const Plan& plan, const LayerRun& layers) {
  const std::string run =
      plan.partitions.size() == 1 ? "" : fmt::format("-{}-{}", layers.first.layer, layers.end.layer);
  return cache_folder() / "experts" / (key.hex() + run);
}

std::span<const ExpertLayer> expert_layers(const ModelFile& model, const LayerRun& run) {
  return model.weights.expert_layers().first(run.end.expert_layer).subspan(run.first.expert_layer);
}

}  // namespace

LoadedModel::LoadedModel(ModelFile& model, ModelFile* drafter_file, Devices& devices, const Config& config,
                         Plan planned, KeptCopies& kept)
    : plan(std::move(planned)),
      key(model_key(model.files)),
      root(kv_root(key, model.model->shape().kv_revision, plan.format)),
      disk(open_disk(model, plan, config, root, devices.runtime())),
      recorder(backend_at(devices, plan, 0), static_cast<int>(model.weights.expert_layers().size()), plan.limits),
      profiler(recorder, model.model->shape().layers, model.weights.expert_layers()),
      partitions(reserve_partitions(model, devices)),
      kv(make_kv(devices)),
      runner(*model.model, describe_partitions(), plan.limits, {plan.kv.slots, plan.speculation.most_drafts}),
      speculator(make_speculator(drafter_file, devices, config)),
      loop(devices.runtime().steps(), runner,
           backends_at(devices, plan, plan.has_gpu() ? plan.gpus_in_use() : std::vector{0}), kv.store, speculator.get(),
           recorder, profiler, schedule_limits(plan), kQueueLimit, plan.predicted.prompt_cost) {
  for (const OnDevice& own : partitions) own.backend->reserve(own.recorder ? plan.limits : plan.workspace_limits());
  read_weights(model, devices, kept);
  if (drafter) drafter->load();
  loop.run_between_steps([&] { warm_up(devices); });
}

std::optional<HostMode> LoadedModel::host_mode() const {
  std::optional<HostMode> mode;
  for (const OnDevice& own : partitions) {
    if (own.experts->host_mode() && mode != HostMode::kUnpinned) mode = own.experts->host_mode();
  }
  return mode;
}

std::vector<LoadedModel::OnDevice> LoadedModel::reserve_partitions(const ModelFile& model, Devices& devices) {
  std::vector<OnDevice> all;
  for (const Plan::Partition& partition : plan.partitions) {
    Backend& backend = backend_at(devices, plan, partition.place);
    OnDevice& own = all.emplace_back(OnDevice{&backend});
    const bool is_primary = partition.place == 0;
    if (!is_primary) own.recorder = std::make_unique<Recorder>(backend, recorder);
    const ExpertDevices used{backend,
                             backends_at(devices, plan, is_primary ? plan.secondary_gpus() : std::vector<int>()),
                             devices.team(), devices.kernels(), recorder_of(own)};
    own.experts = RoutedExperts::reserve(expert_layers(model, partition.layers), partition.experts, used, plan.limits,
                                         hot_set_file(key, plan, partition.layers));
    if (!partition.has_host_weights()) continue;
    own.host_weights = std::make_unique<HostWeights>(backend, recorder_of(own), devices.team(), devices.kernels(),
                                                     model.model->shape(), partition.host_weights);
  }
  return all;
}

TieredKv LoadedModel::make_kv(Devices& devices) {
  std::vector<DeviceKv::Spec> specs;
  std::vector<Recorder*> recorders;
  for (size_t i = 0; i < partitions.size(); ++i) {
    RoutedExperts* experts = partitions[i].experts.get();
    specs.push_back({partitions[i].backend, plan.partitions[i].format, plan.partitions[i].portion, experts->loans(),
                     [experts](int blocks) { experts->lend(blocks); }});
    recorders.push_back(&recorder_of(partitions[i]));
  }
  return {plan.format, plan.kv, root, disk.get(), std::move(specs), recorders, {devices.team(), devices.kernels()},
          plan.limits};
}

// Hits are counted for every chosen GPU, used or not, in the machine's order.
std::vector<LoadedPartition> LoadedModel::describe_partitions() {
  std::vector<LoadedPartition> all;
  for (int i = 0; i < std::ssize(partitions); ++i) {
    const OnDevice& own = partitions[i];
    const int place = plan.partitions[i].place;
    LoadedPartition& partition =
        all.emplace_back(LoadedPartition{*own.backend, plan.partitions[i].layers, *own.experts, kv.devices[i].view,
                                         recorder_of(own), own.host_weights.get()});
    if (partitions.size() > 1) partition.bind_weights = [this, i] { dense.value().bind(i); };
    partition.gpus = {plan.choice.report_index(place)};
    for (const int secondary : place == 0 ? plan.secondary_gpus() : std::vector<int>()) {
      partition.gpus.push_back(plan.choice.report_index(secondary));
    }
  }
  return all;
}

std::unique_ptr<Speculator> LoadedModel::make_speculator(ModelFile* drafter_file, Devices& devices,
                                                         const Config& config) {
  const Plan::Speculation& planned = plan.speculation;
  if (planned.drafter == DrafterKind::kOff) return nullptr;
  Drafter* source = nullptr;
  if (planned.sizes) {
    source = &drafter.emplace(*drafter_file, *planned.sizes, *partitions.back().backend, devices.team(),
                              devices.kernels(), runner);
  } else {
    source = &lookup.emplace(plan.kv.slots, plan.kv.context);
  }
  return std::make_unique<Speculator>(*source, DraftPolicy(planned.costs, config.speculation.tokens),
                                      plan.limits.sequences, planned.most_drafts, recorder);
}

// The dense weights take the last of the VRAM.
void LoadedModel::read_weights(ModelFile& model, Devices& devices, KeptCopies& kept) {
  uint64_t bytes = model.weights.dense_bytes() + plan.host.table;
  std::vector<DenseMemory::Device> holders;
  for (size_t i = 0; i < partitions.size(); ++i) {
    const Plan::Partition& partition = plan.partitions[i];
    holders.push_back({partitions[i].backend, partition.layers});
    if (!kept[i]) bytes += RoutedExperts::load_bytes(expert_layers(model, partition.layers), partition.experts);
  }
  const LoadProgress progress("loading", bytes);
  const std::unique_ptr<Backend> host = cpu::make_backend(devices.team(), devices.kernels());
  dense.emplace(model.weights, holders, DenseMemory::InRam{plan.pieces_in_ram, host.get()});
  for (size_t i = 0; i < partitions.size(); ++i) {
    if (partitions[i].host_weights) partitions[i].host_weights->hold(dense->in_ram());
    partitions[i].experts->load(&kept[i]);
  }
  if (plan.host.table > 0) runner.load_table();
  for (const Gguf& shard : model.files.shards()) check_unchanged(*shard.file);
}

// Runs on the step thread. A GPU runs its largest prefill chunk and captures every CUDA graph now, so that whatever its
// libraries allocate on first use is allocated before serving.
void LoadedModel::warm_up(Devices& devices) {
  if (!plan.has_gpu()) devices.team().lead();
  const bool cuda = plan.choice.kind == DeviceKind::kCuda;
  const int room = std::min(plan.kv.context, plan.kv.primary_blocks() * plan.format.tokens());
  const std::vector<TokenId> tokens(cuda ? std::min(plan.limits.rows, room) : 1);
  std::vector<Place> blocks(plan.format.blocks_for(static_cast<int>(tokens.size())));  // The store has none in use yet.
  const int own_blocks = plan.kv.primary_blocks() - plan.kv.borrowed_blocks;
  for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = {plan.kv.primary_tier(), i % own_blocks};
  if (cuda) {
    runner.rehearse({.tokens = tokens, .text = tokens, .blocks = blocks, .draws = {Draw{}}});
    runner.record_all();
  }
  runner.run(std::array{Chunk{
      .tokens = {tokens.data(), 1}, .text = {tokens.data(), 1}, .blocks = {blocks.data(), 1}, .draws = {Draw{}}}});
  if (drafter) drafter->warm_up();
  double link = 0;
  for (size_t i = 0; i < partitions.size() && plan.has_gpu(); ++i) {
    const Plan::Partition& partition = plan.partitions[i];
    const int number = plan.choice.number(partition.place);
    devices.learn_link_rate(number, [&] { return runner.measure_link(i); });
    link = devices.link_rate(number);
    partitions[i].experts->start_learning(link);
    AttentionPaces paces = partition.attention;
    paces.link *= partition.experts.paces.link / link;
    if (kv.devices[i].host_attention) kv.devices[i].host_attention->start_sharing(paces);
  }
  profiler.start(link);
}

}  // namespace moraine
