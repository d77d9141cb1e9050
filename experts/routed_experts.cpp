#include "experts/routed_experts.h"

#include "experts/host/timed_store.h"
#include "experts/hybrid_experts.h"

namespace moraine {
namespace {

// The base for placements in which the device that runs the model computes every expert, so the host can count the uses
// without asking it.
class UnsharedExperts : public RoutedExperts {
 public:
  UnsharedExperts(std::span<const ExpertLayer> layers, Backend& backend, const OpLimits& limits)
      : layers_(layers), visits_(expert_visits(layers)), backend_(backend), per_token_(limits.experts_per_token) {}

  void begin_step(const ExpertStep& step) override {
    step_ = step;
    uses_ = 0;
    for (int visit = 0; step.decodes && visit < std::ssize(visits_); ++visit) uses_ += uses_in(visit);
  }

 protected:
  uint64_t uses_in(int visit) const { return step_.tokens_in(visit, visits_.size()) * per_token_; }
  // A decode step may be a replay, so it was counted at its start.
  void count(int visit) { uses_ += step_.decodes ? 0 : uses_in(visit); }

  ExpertStep step_;
  std::span<const ExpertLayer> layers_;
  std::vector<int> visits_;
  Backend& backend_;
  uint64_t per_token_;
  uint64_t uses_ = 0;
};

// The CPU back end executes each op at once, so routes can be read, and experts fetched from disk, between ops.
class CpuExperts final : public UnsharedExperts {
 public:
  CpuExperts(std::span<const ExpertLayer> layers, const ExpertPlacement& placement, const ExpertDevices& devices,
             const OpLimits& limits)
      : UnsharedExperts(layers, devices.backend, limits),
        recorder_(devices.recorder),
        placement_(placement),
        team_(devices.team) {}

  void load(KeptCopy* kept) override {
    if (placement_.host)
      store_.emplace(layers_, *placement_.host, backend_, placement_.host_cache, &team_.topology(), kept);
  }

  std::optional<HostMode> host_mode() const override { return store_ ? std::optional(store_->mode()) : std::nullopt; }

  void begin_step(const ExpertStep& step) override {
    UnsharedExperts::begin_step(step);
    if (host_mode() != HostMode::kCached) return;
    std::vector<ExpertId> expected;
    for (int visit = step.first_visit; visit < std::min<int64_t>(step.end_visit, std::ssize(visits_)); ++visit) {
      const ExpertLayer& layer = layers_[visits_[visit]];
      if (!layer.is_nearly_all_used(static_cast<int>(per_token_), step.tokens_in(visit, visits_.size()))) continue;
      for (int expert = 0; expert < layer.shape.count; ++expert) expected.push_back({visits_[visit], expert});
    }
    store_.value().expect_uses(expected);
    team_.expect_disk_waits(!expected.empty());
  }

  void enqueue(const Batch& /*batch*/, int visit, Rows out, Rows x, Routes routes,
               const std::function<void()>& meanwhile) override {
    count(visit);
    const int layer = visits_[visit];
    ExpertTable table = store_.value().table(layer);
    const auto use = [&](const ExpertAddress* addresses) {
      table.addresses = addresses;
      backend_.run(ops::RunExperts{out, x, routes, table});
    };
    compute_from(store_.value(), recorder_, layer, {routes.experts, x.count * per_token_}, std::cref(use),
                 ExpertOrder::kAscending);
    if (meanwhile) meanwhile();
  }

  ExpertCounts end_step(bool /*succeeded*/) override {
    team_.expect_disk_waits(false);
    if (store_) store_->expect_nothing();
    if (store_) store_->check_files();
    return {.cpu = uses_, .disk_reads = store_ ? disk_reads_.take(*store_, recorder_) : 0};
  }

 private:
  Recorder& recorder_;
  ExpertPlacement placement_;
  cpu::Team& team_;
  std::optional<HostStore> store_;
  DiskReads disk_reads_;
};

// All experts are in one GPU's VRAM. Expert i is in slot i.
class ResidentExperts final : public UnsharedExperts {
 public:
  ResidentExperts(std::span<const ExpertLayer> layers, std::span<const int> counts, Backend& backend,
                  const OpLimits& limits)
      : UnsharedExperts(layers, backend, limits), slots_(layers, counts, backend) {}

  void load(KeptCopy* /*kept*/) override {
    std::vector<int> all(Routes::kMaxExperts);
    std::iota(all.begin(), all.end(), 0);
    std::vector<std::span<const int>> occupants;
    for (const ExpertLayer& layer : layers_) occupants.emplace_back(all.data(), layer.shape.count);
    slots_.load(occupants);
  }

  std::optional<HostMode> host_mode() const override { return std::nullopt; }

  void enqueue(const Batch& /*batch*/, int visit, Rows out, Rows x, Routes routes,
               const std::function<void()>& meanwhile) override {
    count(visit);
    backend_.run(ops::RunExperts{out, x, routes, slots_.table(visits_[visit])});
    if (meanwhile) meanwhile();
  }

  ExpertCounts end_step(bool /*succeeded*/) override { return {.gpu_hits = {uses_}}; }

 private:
  GpuSlots slots_;
};

}  // namespace

RoutedExperts::LayerSums RoutedExperts::sums_of(std::span<const ExpertLayer> layers) {
  if (layers.empty()) return {};
  LayerSums sums = HybridExperts::sums_of(layers);
  sums.slots = GpuSlots::table_bytes(layers);
  for (const ExpertLayer& layer : layers) sums.extras += sizeof(float) * layer.extra_count();
  return sums;
}

RoutedExperts::Scratch RoutedExperts::scratch(const LayerSums& sums, const ExpertPlacement& placement,
                                              const OpLimits& limits, int threads) {
  Scratch scratch = placement.is_hybrid() ? HybridExperts::scratch(sums, placement, limits, threads) : Scratch{};
  if (!placement.slots.empty()) scratch.first_gpu += sums.slots;
  if (placement.slots.size() > 1) scratch.further_gpu += sums.slots;
  scratch.host += sums.extras;
  return scratch;
}

uint64_t RoutedExperts::load_bytes(std::span<const ExpertLayer> layers, const ExpertPlacement& placement) {
  const uint64_t in_vram = slot_bytes(layers, placement.held(layers.size()));
  if (!is_copy(placement.host)) return in_vram;
  return ExpertCopy::bytes_for(layers, placement.fixed) + (placement.fixed.empty() ? 0 : in_vram);
}

std::unique_ptr<RoutedExperts> RoutedExperts::reserve(std::span<const ExpertLayer> layers,
                                                      const ExpertPlacement& placement, const ExpertDevices& devices,
                                                      const OpLimits& limits, const std::filesystem::path& hot_set) {
  if (placement.is_hybrid()) return std::make_unique<HybridExperts>(layers, placement, devices, limits, hot_set);
  if (placement.slots.empty() || layers.empty())
    return std::make_unique<CpuExperts>(layers, placement, devices, limits);
  return std::make_unique<ResidentExperts>(layers, placement.slots.front(), devices.backend, limits);
}

}  // namespace moraine
