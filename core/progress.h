#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace moraine {

// Such as "1:05" or "2:10:00".
std::string format_time_left(double seconds);

// A line of fewer than `columns` characters, such as "loading [##    ]  25% 2.1 GB/s, 0:06 left".
std::string progress_bar(std::string_view label, double share, std::string_view pace, size_t columns);

// Shows on standard error how a long task advances: as a bar on a terminal, and as a line of the log every few seconds
// elsewhere. It is silent at first, and unless the log's level admits kInfo.
class ProgressDisplay {
 public:
  ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  // Erases the bar.
  ~ProgressDisplay();

  // `state` has sentence() and bar(), as LoadState does. `seconds` are since the task began.
  void show(double seconds, const auto& state) {
    if (is_due(seconds)) write(terminal_ ? state.bar(columns()) : state.sentence());
  }
  // Makes the next show() write, whatever the time.
  void show_at_once() { due_ = 0; }

 private:
  static size_t columns();
  bool is_due(double seconds);
  void write(std::string line);

  bool terminal_;
  double due_;  // in seconds: when the display is next updated
  bool shown_ = false;
};

// How far a load has come, and its text for the user.
struct LoadState {
  std::string label;
  uint64_t total_bytes = 0;
  uint64_t done_bytes = 0;
  double seconds = 0;

  // None until something has been read.
  std::optional<double> seconds_left() const;
  // Such as "loading: 25% of 16.0 GiB, 2.1 GB/s, 0:06 left".
  std::string sentence() const;
  // The figures of sentence() with a progress bar, cut to fewer than `columns` characters.
  std::string bar(size_t columns) const;
};

// While it lives, shows how the process's loading advances. Of several alive at once, the newest is shown.
class LoadProgress {
 public:
  using Timer = std::function<double()>;  // seconds

  LoadProgress(std::string label, uint64_t total_bytes);
  LoadProgress(std::string label, uint64_t total_bytes, Timer clock);
  LoadProgress(const LoadProgress&) = delete;
  LoadProgress& operator=(const LoadProgress&) = delete;
  ~LoadProgress();

  // Safe from any thread, and does nothing if no LoadProgress is alive.
  static void advance(uint64_t bytes);
  // Of the one that is shown, if any. Safe from any thread.
  static std::optional<LoadState> current();
  uint64_t done_bytes() const;

 private:
  void show();

  LoadState state_;
  Timer clock_;
  double start_;
  std::optional<ProgressDisplay> display_{std::in_place};
};

}  // namespace moraine
