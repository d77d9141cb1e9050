#include "engine/placed.h"

#include "core/progress.h"
#include "engine/kv_root.h"
#include "io/file_change.h"
#include "io/user_folders.h"

namespace moraine {
namespace {

// Where experts are streamed, a step of 128 tokens already reads them all, and one of 1,024 takes not much longer.
int busy_rows(const Plan& plan) {
  return plan.choice.kind == DeviceKind::kCuda && plan.experts.piece_bytes > 0 ? 1024 : 128;
}

// Null if the plan has no disk tier.
std::unique_ptr<DiskStore> open_disk(const ModelFile& model, const Plan& plan, const Config& config,
                                     const BlockKey& root) {
  if (plan.kv.disk_blocks == 0) return nullptr;
  const std::string name = model.files.name();
  std::unique_ptr<DiskStore> disk;
  try {
    disk = std::make_unique<DiskStore>(DiskStore::Options{config.kv.dir, plan.disk.kv, config.kv.io, root, name},
                                       plan.format);
  } catch (const Error& error) {
    throw DiskUnusable(error.what());
  }
  if (disk->slots() < plan.kv.disk_blocks) {
    throw DiskUnusable(fmt::format("other files in {} take part of kv.disk; move them away, or set another kv.dir",
                                   quote(config.kv.dir.native())));
  }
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

Placed::Placed(ModelFile& model, Devices& devices, const Config& config, Plan planned, KeptCopy& kept)
    : plan(std::move(planned)),
      key(model_key(model.files)),
      root(kv_root(key, model.model->shape().kv_revision, plan.format)),
      disk(open_disk(model, plan, config, root)),
      recorder(devices.backend(), static_cast<int>(model.weights.expert_layers().size()), plan.limits),
      profiler(recorder, model.model->shape().layers, model.weights.expert_layers()),
      kv(devices.backend(), plan.format, plan.kv, root, disk.get(), recorder),
      experts(reserve_experts(model, devices, plan, key, recorder)),
      runner(devices.backend(), *model.model, *experts, kv.view, recorder, plan.limits),
      loop(runner, backends_in_use(devices, plan), kv.store, recorder, profiler,
           {plan.kv.slots, plan.kv.near_blocks(), plan.format.tokens(), plan.limits.rows, busy_rows(plan),
            static_cast<int>(plan.kv.longest_context(plan.format) / plan.format.tokens())},
           kQueueLimit) {
  devices.backend().reserve(plan.limits);
  read_weights(model, devices.backend(), kept);
  loop.run_between_steps([&] { warm_up(devices); });
}

// The dense weights take the last of the VRAM.
void Placed::read_weights(ModelFile& model, Backend& backend, KeptCopy& kept) {
  const uint64_t expert_bytes = kept ? 0 : RoutedExperts::load_bytes(model.weights.expert_layers(), plan.experts);
  const LoadProgress progress("loading", model.weights.dense_bytes() + expert_bytes);
  dense = model.weights.load(backend);
  experts->load(&kept);
  for (const Gguf& shard : model.files.shards()) check_unchanged(*shard.file);
}

// A GPU runs its largest shapes now, so that whatever its libraries take on first use is taken before serving.
void Placed::warm_up(Devices& devices) {
  if (!plan.device) devices.team().lead();
  const bool cuda = plan.choice.kind == DeviceKind::kCuda;
  const int room = std::min(plan.kv.context, plan.kv.near_blocks() * plan.format.tokens());
  const std::vector<TokenId> tokens(cuda ? std::min(plan.limits.rows, room) : 1);
  std::vector<Place> blocks(plan.format.blocks_for(static_cast<int>(tokens.size())));  // The store has none in use yet.
  for (int slot = 0; slot < std::ssize(blocks); ++slot) blocks[slot] = {plan.kv.near_tier(), slot};
  if (cuda) {
    runner.rehearse({.tokens = tokens, .blocks = blocks, .wants_output = true});
    runner.record_all();
  }
  runner.run(std::array{Chunk{.tokens = {tokens.data(), 1}, .blocks = {blocks.data(), 1}, .wants_output = true}});
  devices.learn_link_rate([&] { return runner.measure_link(); });
  if (plan.device) experts->start_learning(devices.link_rate());
  profiler.start(plan.device ? devices.link_rate() : 0);
}

}  // namespace moraine
