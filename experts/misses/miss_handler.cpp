#include "experts/misses/miss_handler.h"

#include "core/ops/batch_parts.h"
#include "experts/host/timed_store.h"

namespace moraine {

MissHandler::MissHandler(std::span<const ExpertLayer> layers, std::optional<HostStore>& store, bool uses_cpu,
                         const ExpertCache& cache, const ExpertDevices& devices, const OpLimits& limits)
    : layers_(layers), store_(store), recorder_(devices.recorder), chunk_rows_(limits.rows) {
  if (uses_cpu) runner_.emplace(devices.team, devices.kernels, limits);
  if (!devices.further.empty()) secondary_.emplace(devices.further, cache, limits, devices.team);
}

void MissHandler::report_to(ExpertCounts& counts, MissModel* model) {
  counts_ = &counts;
  model_ = model;
}

void MissHandler::answer(int layer, Rows reply, Rows x, Routes routes) {
  if (!secondary_) return run_on_cpu(layer, reply, x, routes);
  for (int first = 0; first < x.count; first += chunk_rows_) {
    const int count = std::min(chunk_rows_, x.count - first);
    run_everywhere(layer, part_of(reply, first, count), part_of(x, first, count), routes.from_row(first));
  }
}

void MissHandler::run_everywhere(int layer, Rows reply, Rows x, Routes routes) {
  secondary_.value().start(layer, x, routes, counts_->gpu_hits);
  const auto finish = [&] {
    recorder_.on_host(Activity::kFurtherGpus, layers_[layer].block, [&] { secondary_.value().finish(reply); });
  };
  const std::exception_ptr failure = first_failure({[&] { run_on_cpu(layer, reply, x, routes); }, finish});
  if (failure) std::rethrow_exception(failure);
}

void MissHandler::run_on_cpu(int layer, Rows reply, Rows x, Routes routes) {
  const std::span<const int32_t> experts(routes.experts, static_cast<size_t>(x.count) * routes.per_token);
  const auto uses = static_cast<int>(std::ranges::count_if(experts, [](int32_t expert) { return expert >= 0; }));
  if (uses == 0) return;

  HostStore& store = store_.value();
  ExpertTable table = store.table(layer);
  const auto use = [&](const ExpertAddress* addresses) {
    table.addresses = addresses;
    runner_.value().run(reply, x, routes, table);
  };
  // `seconds` leaves out waits for the disk: fetching the expert to the GPU would not have spared them.
  const auto [distinct, seconds] =
      compute_from(store, recorder_, layer, experts, std::cref(use), ExpertOrder::kReadyFirst);
  counts_->cpu += uses;
  if (model_ != nullptr) model_->observe_cpu(layers_[layer].expert_bytes(), distinct, uses, seconds);
}

}  // namespace moraine
