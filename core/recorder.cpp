#include "core/recorder.h"

#include "core/spin.h"

namespace moraine {
namespace {

// Spans beyond these limits go unrecorded. Only a step that stages gigabytes of KV in small runs has so many.
constexpr size_t kMostStamped = 8192;
constexpr size_t kMostUploads = 1024;
constexpr size_t kMostSpans = 32768;
constexpr size_t kStamps = 2 * (kMostStamped + kMostUploads);

bool is_detail(Activity activity) { return activity == Activity::kLayer || activity == Activity::kAttention; }

}  // namespace

size_t Recorder::host_bytes(int expert_layers, const OpLimits& limits) {
  return sizeof(int64_t) * kStamps + sizeof(int32_t) * expert_layers * limits.sequences * limits.experts_per_token;
}

Recorder::Recorder(Backend& backend, int expert_layers, const OpLimits& limits)
    : backend_(backend),
      per_token_(limits.experts_per_token),
      routes_per_layer_(limits.sequences * per_token_),
      memory_(backend.allocate_mapped(host_bytes(expert_layers, limits))),
      stamps_(reinterpret_cast<int64_t*>(memory_.get())),
      routes_(reinterpret_cast<int32_t*>(stamps_ + kStamps)) {}

Recorder::Recorder(Backend& backend, Recorder& lead)
    : backend_(backend),
      lead_(lead),
      per_token_(lead.per_token_),
      routes_per_layer_(lead.routes_per_layer_),
      memory_(backend.allocate_mapped(host_bytes(0, {}))),
      stamps_(reinterpret_cast<int64_t*>(memory_.get())),
      routes_(lead.routes_) {
  lead.followers_.push_back(this);
}

void Recorder::add(const Span& span) {
  const std::lock_guard lock(lead_.mutex_);
  if (lead_.spans_.size() < kMostSpans) lead_.spans_.push_back(span);
}

void Recorder::add_from_device(const Span& span) {
  if (from_device_.size() < kMostSpans) from_device_.push_back(span);
}

void Recorder::on_device(Activity activity, int layer, const std::function<void()>& work) {
  if (stamped_.size() == kMostStamped || (is_detail(activity) && !detailed())) return work();
  const Range range(backend_, activity);
  int64_t* times = stamps_ + 2 * stamped_.size();
  stamped_.push_back({activity, layer, times});
  backend_.stamp(times);
  work();
  backend_.stamp(times + 1);
}

void Recorder::on_side(int layer, const std::function<void()>& work) {
  if (!detailed() || uploads_.size() == kMostUploads) return work();
  int64_t* times = stamps_ + 2 * (kMostStamped + uploads_begun_++ % kMostUploads);
  times[1] = 0;
  backend_.side().stamp(times);
  work();
  backend_.side().stamp(times + 1);
  uploads_.push_back({Activity::kUpload, layer, times});
}

// No stamp is queued ahead of a replayed step, so a graph's stamps have the same addresses at every replay.
void Recorder::replay(int key, const std::function<void()>& enqueue) {
  key = 2 * key + static_cast<int>(detailed());
  backend_.replay(key, [&] {
    stamped_.clear();
    enqueue();
    replays_[key] = stamped_;
  });
  stamped_ = replays_.at(key);
}

void Recorder::copy_routes(int expert_layer, Routes routes, int rows) {
  const int count = rows * per_token_;
  if (!detailed() || count > routes_per_layer_) return;
  backend_.download(routes_ + static_cast<size_t>(expert_layer) * routes_per_layer_, routes.experts,
                    sizeof(int32_t) * count);
}

std::span<const int32_t> Recorder::routes(int expert_layer, int row) const {
  return {routes_ + static_cast<size_t>(expert_layer) * routes_per_layer_ + row * per_token_,
          static_cast<size_t>(per_token_)};
}

void Recorder::calibrate() {
  for (Recorder* follower : followers_) follower->calibrate();
  const std::atomic_ref stamp(*stamps_);
  for (int round = 0; round < 4; ++round) {
    stamp = 0;
    const int64_t before = host_time();
    backend_.stamp(stamps_);
    for (Spin spin; stamp == 0 && !(spin.pause() && backend_.idle());) {
    }
    const int64_t after = host_time();
    backend_.synchronize();
    bound_offset(before - stamp, after - stamp);
  }
}

void Recorder::collect(int64_t launched, bool succeeded) {
  const int64_t drained = host_time();
  if (!succeeded) {
    stamped_.clear();
    uploads_.clear();
    from_device_.clear();
    return;
  }
  for (const auto& [activity, layer, times] : stamped_) {
    // The step ran between `launched` and `drained`. Clamping the offset to every step's bounds narrows it, and follows
    // the clocks' drift.
    if (activity == Activity::kDevice) bound_offset(launched - times[0], drained - times[1]);
    from_device_.push_back(
        {activity, activity != Activity::kDevice && !is_detail(activity), layer, times[0], times[1]});
  }
  stamped_.clear();
  for (; !uploads_.empty(); uploads_.pop_front()) {
    const auto& [activity, layer, times] = uploads_.front();
    if (std::atomic_ref(times[1]).load(std::memory_order_acquire) == 0) break;
    from_device_.push_back({activity, false, layer, times[0], times[1]});
  }
  for (Span& span : from_device_) {
    span.begin += offset_;
    span.end += offset_;
    add(span);
  }
  from_device_.clear();
}

void Recorder::take(StepRecord& record) {
  for (size_t i = 0; i < bytes_.size(); ++i) record.bytes[i] = bytes_[i].exchange(0, std::memory_order_relaxed);
  record.spans.clear();
  const std::lock_guard lock(mutex_);
  record.spans.swap(spans_);
}

}  // namespace moraine
