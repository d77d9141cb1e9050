#include "engine/plan/known_gpus.h"

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <vector>

#include "core/ascii.h"

namespace moraine {
namespace {

constexpr auto kKnown = std::to_array<KnownGpu>({
    {"2060", 336, 26},
    {"2060 Super", 448, 29, 8},
    {"2070", 448, 30, 8},
    {"2070 Super", 448, 36, 8},
    {"2080", 448, 40, 8},
    {"2080 Super", 496, 45, 8},
    {"2080 Ti", 616, 54, 11},
    {"Titan RTX", 672, 130, 24},
    {"3050", 224, 18},
    {"3060", 360, 25},
    {"3060 Ti", 448, 32, 8},
    {"3070", 448, 41, 8},
    {"3070 Ti", 608, 43, 8},
    {"3080", 760, 60},
    {"3080 Ti", 912, 68, 12},
    {"3090", 936, 71, 24},
    {"3090 Ti", 1008, 80, 24},
    {"4060", 272, 30, 8},
    {"4060 Ti", 288, 44},
    {"4070", 504, 58, 12},
    {"4070 Super", 504, 71, 12},
    {"4070 Ti", 504, 80, 12},
    {"4070 Ti Super", 672, 88, 16},
    {"4080", 717, 97, 16},
    {"4080 Super", 736, 104, 16},
    {"4090", 1008, 165, 24},
    {"5050", 320, 26, 8},
    {"5060", 448, 38, 8},
    {"5060 Ti", 448, 47},
    {"5070", 672, 62, 12},
    {"5070 Ti", 896, 88, 16},
    {"5080", 960, 113, 16},
    {"5090", 1792, 210, 32},
    {"A2000", 288, 32},
    {"A4000", 448, 77, 16},
    {"A5000", 768, 111, 24},
    {"A6000", 768, 155, 48},
    {"6000 Ada", 960, 364, 48},
    {"PRO 6000", 1792, 500, 95},
    {"T4", 320, 65, 15},
    {"A10", 600, 125, 22},
    {"A40", 696, 150, 45},
    {"L4", 300, 121, 22},
    {"L40", 864, 181, 45},
    {"L40S", 864, 362, 45},
    {"A100", 1935, 312},
    {"A100 40GB", 1555, 312, 40},
    {"H100", 3350, 989, 79},
    {"H100 PCIe", 2000, 756, 79},
    {"H100 NVL", 3900, 835, 93},
    {"H200", 4800, 989, 140},
    {"GH200", 4000, 989},
    {"B200", 8000, 2250, 179},
    {"GB10", 273, 100},
    {"DGX Spark", 273, 100},
});

// Runs of digits and runs of letters, in lower case: "RTX4070Ti" has "rtx", "4070" and "ti".
std::vector<std::string> words_of(std::string_view name) {
  const auto kind = [](char c) { return c >= '0' && c <= '9' ? 1 : c >= 'a' && c <= 'z' ? 2 : 0; };
  std::vector<std::string> words;
  for (int last = 0; const char c : ascii::lower(name)) {
    if (kind(c) != 0 && kind(c) != last) words.emplace_back();
    if (kind(c) != 0) words.back() += c;
    last = kind(c);
  }
  return words;
}

}  // namespace

// The listed name with the most words wins, so that a "4070 Ti" is no "4070". A laptop's card of the same name is
// another card.
const KnownGpu* find_known_gpu(std::string_view name) {
  const std::vector<std::string> given = words_of(name);
  const auto is_given = [&](const std::string& word) { return std::ranges::count(given, word) > 0; };
  if (is_given("laptop") || is_given("mobile")) return nullptr;
  const KnownGpu* best = nullptr;
  size_t most = 0;
  for (const KnownGpu& known : kKnown) {
    const std::vector<std::string> words = words_of(known.name);
    const auto model = std::span(words).first(known.name.front() > '9' ? 2 : 1);
    if (words.size() <= most || std::ranges::search(given, model).empty() || !std::ranges::all_of(words, is_given)) {
      continue;
    }
    best = &known;
    most = words.size();
  }
  return best;
}

}  // namespace moraine
