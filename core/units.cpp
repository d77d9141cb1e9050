#include "core/units.h"

#include <fmt/core.h>

#include <array>

namespace moraine {

std::string format_count(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_bytes(uint64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; value >= kKiB; ++unit) value /= kKiB;
  return fmt::format("{:.{}f} {}", value, value < 10 ? 2 : 1, kUnits[unit]);
}

std::string format_rate(double bytes_a_second) {
  if (bytes_a_second >= 999.5e6) return fmt::format("{:.1f} GB/s", bytes_a_second / 1e9);
  return fmt::format("{:.3g} MB/s", bytes_a_second / 1e6);
}

}  // namespace moraine
