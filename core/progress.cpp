#include "core/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "core/clock.h"
#include "core/log.h"
#include "core/units.h"

namespace moraine {
namespace {

// Seconds before the first bar, between redraws, and between lines of the log.
constexpr double kFirstBar = 0.5, kBetweenBars = 0.1, kBetweenLines = 5;

std::mutex mutex;  // guards `alive` and all that it points to
std::vector<LoadProgress*> alive;

bool can_redraw() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

double share_done(const LoadState& state) {
  return state.done_bytes >= state.total_bytes
             ? 1
             : static_cast<double>(state.done_bytes) / static_cast<double>(state.total_bytes);
}

// Rounded down, but not by an error of the division.
size_t parts_done(double share, size_t whole) { return static_cast<size_t>(share * static_cast<double>(whole) + 1e-9); }

double bytes_per_second(const LoadState& state) {
  return state.seconds > 0 ? static_cast<double>(state.done_bytes) / state.seconds : 0;
}

std::string pace(const LoadState& state) {
  const std::optional<double> left = state.seconds_left();
  if (!left) return "starting";
  return fmt::format("{}, {} left", format_rate(bytes_per_second(state)), format_time_left(*left));
}

}  // namespace

std::string format_time_left(double seconds) {
  const auto left = static_cast<uint64_t>(std::ceil(seconds));
  if (left < 3600) return fmt::format("{}:{:02}", left / 60, left % 60);
  return fmt::format("{}:{:02}:{:02}", left / 3600, left / 60 % 60, left % 60);
}

std::string progress_bar(std::string_view label, double share, std::string_view pace, size_t columns) {
  constexpr size_t kNarrowest = 10, kWidest = 40;
  constexpr size_t kFigures = 34;  // columns set aside for the figures, so that the bar keeps its width
  const size_t width = std::min(kWidest, columns - std::min(columns, label.size() + kFigures));
  const std::string figures = fmt::format("{:3}% {}", parts_done(share, 100), pace);
  const std::string line = width < kNarrowest ? figures
                                              : fmt::format("{} [{:<{}}] {}", label,
                                                            std::string(parts_done(share, width), '#'), width, figures);
  return line.substr(0, columns - 1);
}

ProgressDisplay::ProgressDisplay() : terminal_(can_redraw()), due_(terminal_ ? kFirstBar : kBetweenLines) {}

ProgressDisplay::~ProgressDisplay() {
  if (shown_ && terminal_) log::set_status("");
}

size_t ProgressDisplay::columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// The log of a task that takes an hour gets a line a minute.
bool ProgressDisplay::is_due(double seconds) {
  if (seconds < due_ || !log::enabled(log::Level::kInfo)) return false;
  due_ = seconds + (terminal_ ? kBetweenBars : std::clamp(seconds / 10, kBetweenLines, 60.0));
  return true;
}

void ProgressDisplay::write(std::string line) {
  shown_ = true;
  terminal_ ? log::set_status(std::move(line)) : log::write(log::Level::kInfo, line);
}

std::optional<double> LoadState::seconds_left() const {
  const double rate = bytes_per_second(*this);
  if (rate == 0) return std::nullopt;
  return static_cast<double>(total_bytes - std::min(done_bytes, total_bytes)) / rate;
}

std::string LoadState::sentence() const {
  return fmt::format("{}: {}% of {}, {}", label, parts_done(share_done(*this), 100), format_bytes(total_bytes),
                     pace(*this));
}

std::string LoadState::bar(size_t columns) const {
  return progress_bar(label, share_done(*this), pace(*this), columns);
}

LoadProgress::LoadProgress(std::string label, uint64_t total_bytes)
    : LoadProgress(std::move(label), total_bytes, [start = Clock::now()] { return seconds_since(start); }) {}

LoadProgress::LoadProgress(std::string label, uint64_t total_bytes, Timer clock)
    : state_{std::move(label), total_bytes}, clock_(std::move(clock)), start_(clock_()) {
  const std::lock_guard lock(mutex);
  alive.push_back(this);
}

LoadProgress::~LoadProgress() {
  const std::lock_guard lock(mutex);
  std::erase(alive, this);
  display_.reset();
}

void LoadProgress::advance(uint64_t bytes) {
  const std::lock_guard lock(mutex);
  if (alive.empty()) return;
  alive.back()->state_.done_bytes += bytes;
  alive.back()->show();
}

uint64_t LoadProgress::done_bytes() const {
  const std::lock_guard lock(mutex);
  return state_.done_bytes;
}

void LoadProgress::show() {
  state_.seconds = clock_() - start_;
  display_.value().show(state_.seconds, state_);
}

std::optional<LoadState> LoadProgress::current() {
  const std::lock_guard lock(mutex);
  return alive.empty() ? std::nullopt : std::optional(alive.back()->state_);
}

}  // namespace moraine
