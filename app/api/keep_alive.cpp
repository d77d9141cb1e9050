#include "app/api/keep_alive.h"

#include <charconv>

namespace moraine::api {

std::optional<double> parse_duration(std::string_view text) {
  constexpr auto kUnits = std::to_array<std::pair<std::string_view, double>>(
      {{"ns", 1e-9}, {"us", 1e-6}, {"µs", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}});
  constexpr std::string_view kDigits = "0123456789.";
  const double sign = text.starts_with('-') ? -1 : 1;
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  if (text.empty()) return std::nullopt;
  const bool is_bare = text.find_first_not_of(kDigits) == std::string_view::npos;

  double seconds = 0;
  while (!text.empty()) {
    const std::string_view number = text.substr(0, text.find_first_not_of(kDigits));
    text.remove_prefix(number.size());
    const std::string_view name = text.substr(0, text.find_first_of(kDigits));
    text.remove_prefix(name.size());
    double value = 0;
    const auto [end, error] = std::from_chars(number.begin(), number.end(), value);
    const auto* unit = std::ranges::find(kUnits, is_bare ? "s" : name, [](const auto& each) { return each.first; });
    if (error != std::errc() || end != number.end() || unit == kUnits.end()) return std::nullopt;
    seconds += value * unit->second;
  }
  return sign * seconds;
}

std::optional<serving::KeepAlive> read_keep_alive(const Field& field) {
  constexpr double kCentury = 100.0 * 365 * 24 * 3600;
  if (field.is_blank()) return std::nullopt;
  std::optional<double> seconds;
  if (field.json().is_number()) seconds = field.json().get<double>();
  if (field.is_text()) seconds = parse_duration(field.text());
  if (!seconds) field.expected("a number of seconds, or a duration such as '5m' or '1h30m'");
  if (*seconds < 0 || *seconds >= kCentury) return serving::kForever;
  return std::chrono::round<serving::KeepAlive>(std::chrono::duration<double>(*seconds));
}

}  // namespace moraine::api
