#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "core/backend.h"
#include "core/step_record.h"

namespace moraine {

// The built-in profiler. It collects the current step's *spans* (who did what, from when to when) and the bytes that
// crossed each bus. Work on the device is timed by *stamps*: writes of the device's clock, queued between ops.
//
// It is always on: a replayed step gains two stamps, and the rest are clock readings that its kernels and threads take
// anyway. *Detail*, which a profile asks for, adds stamps for each layer, attention and upload, and a copy of the
// routes.
//
// Any thread may call count(), add() and on_host(). The rest belongs to the step thread.
class Recorder {
 public:
  static size_t host_bytes(int expert_layers, const OpLimits& limits);

  Recorder(Backend& backend, int expert_layers, const OpLimits& limits);
  // For a further GPU that runs layers, which has a clock and graphs of its own. What it records goes to `lead`, whose
  // detail it follows.
  Recorder(Backend& backend, Recorder& lead);

  bool detailed() const { return lead_.detailed_; }
  void set_detailed(bool detailed) { detailed_ = detailed; }

  void count(Traffic traffic, uint64_t bytes) { lead_.bytes_[traffic].fetch_add(bytes, std::memory_order_relaxed); }
  void add(const Span& span);
  // Adds a span whose times are by the device's clock. collect() converts them to the host's.
  void add_from_device(const Span& span);

  // on_host() times `work` itself. on_device() and on_side() time what `work` gives to the device's main or side queue.
  template <class Work>
  void on_host(Activity activity, int layer, const Work& work) {
    const Range range(backend_, activity);
    const int64_t begin = host_time();
    work();
    add({activity, false, layer, begin, host_time()});
  }
  void on_device(Activity activity, int layer, const std::function<void()>& work);
  void on_side(int layer, const std::function<void()>& work);

  // Backend::replay, which also remembers the graph's stamps, so that every repeat yields its spans.
  void replay(int key, const std::function<void()>& enqueue);

  // In detail, has the device report the experts that a decode step chose in a layer.
  void copy_routes(int expert_layer, Routes routes, int rows);
  // What copy_routes() reported for one row. Valid once the device has drained.
  std::span<const int32_t> routes(int expert_layer, int row) const;

  // Measures the offset from the device's clock to the host's. Steps bound it only loosely, since the host sees their
  // ends late. Call it between steps.
  void calibrate();
  // Takes in the device's spans for a step that was begun at `launched`, and that has now drained.
  void collect(int64_t launched, bool succeeded);
  // Moves the spans and byte counts gathered since the last call into `record`.
  void take(StepRecord& record);

 private:
  // An NVTX range, which Nsight shows.
  struct Range {
    Range(Backend& owner, Activity activity) : backend(owner) { backend.push_range(name(activity)); }
    Range(const Range&) = delete;
    Range& operator=(const Range&) = delete;
    ~Range() { backend.pop_range(); }
    Backend& backend;
  };
  struct Stamped {
    Activity activity;
    int layer;
    int64_t* times;  // the begin and the end
  };

  void bound_offset(int64_t least, int64_t most) { offset_ = std::min(std::max(offset_, least), most); }

  Backend& backend_;
  Recorder& lead_ = *this;
  std::vector<Recorder*> followers_;
  const int per_token_;
  const int routes_per_layer_;
  Buffer memory_;
  int64_t* stamps_;
  int32_t* routes_;
  bool detailed_ = false;
  int64_t offset_ = 0;  // nanoseconds to add to the device's clock to get the host's

  std::vector<Stamped> stamped_;                           // the current step's
  std::unordered_map<int, std::vector<Stamped>> replays_;  // each recorded graph's, by key
  std::deque<Stamped> uploads_;                            // on the side queue, so they may outlast their step
  size_t uploads_begun_ = 0;
  std::vector<Span> from_device_;

  std::array<std::atomic<uint64_t>, kTrafficCount> bytes_{};
  std::mutex mutex_;  // guards `spans_`
  std::vector<Span> spans_;
};

}  // namespace moraine
