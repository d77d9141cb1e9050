#include "engine/plan/known_gpus.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "core/ascii.h"
#include "core/units.h"

namespace moraine {
namespace {

constexpr auto kKnown = std::to_array<KnownGpu>({
    {"2060", 336, 26, 6},
    {"2060", 336, 29, 12},
    {"2060 Super", 448, 29, 8},
    {"2070", 448, 30, 8},
    {"2070 Super", 448, 36, 8},
    {"2080", 448, 40, 8},
    {"2080 Super", 496, 45, 8},
    {"2080 Ti", 616, 54, 11},
    {"Titan RTX", 672, 130, 24},
    {"3050", 168, 14, 6},
    {"3050", 224, 18, 8},
    {"3060", 240, 25, 8},
    {"3060", 360, 25, 12},
    {"3060 Ti", 448, 32, 8},
    {"3070", 448, 41, 8},
    {"3070 Ti", 608, 43, 8},
    {"3080", 760, 60, 10},
    {"3080", 912, 61, 12},
    {"3080 Ti", 912, 68, 12},
    {"3090", 936, 71, 24},
    {"3090 Ti", 1008, 80, 24},
    {"4060", 272, 30, 8},
    {"4060 Ti", 288, 44, 8},
    {"4060 Ti", 288, 44, 16},
    {"4070", 504, 58, 12},
    {"4070 Super", 504, 71, 12},
    {"4070 Ti", 504, 80, 12},
    {"4070 Ti Super", 672, 88, 16},
    {"4080", 717, 97, 16},
    {"4080 Super", 736, 104, 16},
    {"4090", 1008, 165, 24},
    {"5050", 320, 26, 8},
    {"5060", 448, 38, 8},
    {"5060 Ti", 448, 47, 8},
    {"5060 Ti", 448, 47, 16},
    {"5070", 672, 62, 12},
    {"5070 Ti", 896, 88, 16},
    {"5080", 960, 113, 16},
    {"5090", 1792, 210, 32},
    {"A2000", 288, 32, 6},
    {"A2000", 288, 32, 12},
    {"A4000", 448, 77, 16},
    {"A5000", 768, 111, 24},
    {"A6000", 768, 155, 48},
    {"8000", 672, 130, 48},
    {"4000 Ada", 360, 107, 20},
    {"5000 Ada", 576, 261, 32},
    {"6000 Ada", 960, 364, 48},
    {"A6000 Ada", 960, 364, 48},
    {"4000 PRO", 672, 148, 24},
    {"5000 PRO", 1344, 260, 48},
    {"5000 PRO", 1344, 260, 72},
    {"6000 PRO", 1792, 500, 95},
    {"T4", 320, 65, 15},
    {"A10", 600, 125, 22},
    {"A30", 933, 165, 24},
    {"A40", 696, 150, 45},
    {"L4", 300, 121, 22},
    {"L40", 864, 181, 45},
    {"L40S", 864, 362, 45},
    {"A100", 1555, 312, 40},
    {"A100", 1935, 312, 80},
    {"H20", 4000, 148, 95},
    {"H100", 3350, 989, 79},
    {"H100 PCIe", 2000, 756, 79},
    {"H100 NVL", 3900, 835, 93},
    {"H200", 4800, 989, 140},
    {"GH200", 4000, 989, 95},
    {"GH200", 4900, 989, 143},
    {"B200", 8000, 2250, 179},
    {"GB10", 273, 100, KnownGpu::kUnified},
    {"DGX Spark", 273, 100, KnownGpu::kUnified},
});

using Words = std::vector<std::string>;

// Runs of digits and runs of letters, in lower case: "RTX4070Ti" has "rtx", "4070" and "ti".
Words words_of(std::string_view name) {
  const auto kind = [](char c) { return c >= '0' && c <= '9' ? 1 : c >= 'a' && c <= 'z' ? 2 : 0; };
  Words words;
  for (int last = 0; const char c : ascii::lower(name)) {
    if (kind(c) != 0 && kind(c) != last) words.emplace_back();
    if (kind(c) != 0) words.back() += c;
    last = kind(c);
  }
  return words;
}

// Removes the first run of those words, and returns whether there was one.
bool take(Words& words, std::string_view phrase) {
  const auto found = std::ranges::search(words, words_of(phrase));
  if (found.empty()) return false;
  words.erase(found.begin(), found.end());
  return true;
}

// Removes a size such as "16GB", and returns its number.
std::optional<int> take_size(Words& words) {
  const auto at = std::ranges::adjacent_find(words, [](const std::string& number, const std::string& unit) {
    return number.front() <= '9' && number.size() <= 3 && (unit == "g" || unit == "gb" || unit == "gib");
  });
  if (at == words.end()) return std::nullopt;
  const int size = std::stoi(*at);
  words.erase(at, at + 2);
  return size;
}

// A listed name is a model, such as "4070" or "A100", and then words that may stand anywhere, such as "Ti".
bool take_card(Words& words, const KnownGpu& known) {
  const std::string_view name = known.name;
  const Words own = words_of(name);
  const bool has_prefix = name.front() > '9';
  return take(words, has_prefix ? own[0] + " " + own[1] : own[0]) &&
         std::ranges::all_of(std::span(own).subspan(has_prefix ? 2 : 1),
                             [&](const std::string& word) { return take(words, word); });
}

// Every size of the card. The listed name with the most words wins, so that a "4070 Ti" is no "4070". A laptop's card
// of the same name is another card.
std::span<const KnownGpu> sizes_of(const Words& given) {
  for (const char* word : {"laptop", "mobile", "m"}) {
    if (std::ranges::count(given, word) > 0) return {};
  }
  const KnownGpu* best = nullptr;
  size_t fewest_left = given.size();
  for (const KnownGpu& known : kKnown) {
    if (Words left = given; take_card(left, known) && left.size() < fewest_left) {
      best = &known;
      fewest_left = left.size();
    }
  }
  if (best == nullptr) return {};
  return {best, static_cast<size_t>(std::ranges::count(kKnown, best->name, &KnownGpu::name))};
}

}  // namespace

const KnownGpu* find_known_gpu(std::string_view name, uint64_t memory) {
  const std::span<const KnownGpu> sizes = sizes_of(words_of(name));
  const auto distance = [&](const KnownGpu& known) {
    return std::abs(known.gibibytes - static_cast<double>(memory) / kGiB);
  };
  return sizes.empty() ? nullptr : &*std::ranges::min_element(sizes, {}, distance);
}

std::optional<uint64_t> memory_named(std::string_view name) {
  Words words = words_of(name);
  const std::span<const KnownGpu> sizes = sizes_of(words);
  if (sizes.empty() || sizes.front().gibibytes == KnownGpu::kUnified) return std::nullopt;
  const std::optional<int> stated = take_size(words);
  take_card(words, sizes.front());
  for (const char* harmless : {"nvidia",      "geforce", "rtx",      "tesla",   "quadro",  "generation", "blackwell",
                               "workstation", "server",  "founders", "edition", "fe",      "max q",      "pcie",
                               "nvl",         "sxm 4",   "sxm 5",    "sxm",     "hbm 3 e", "hbm 3"}) {
    take(words, harmless);
  }
  if (!words.empty()) return std::nullopt;
  if (!stated) return sizes.size() == 1 ? std::optional(sizes.front().gibibytes * kGiB) : std::nullopt;

  // A maker's figure includes what ECC takes. Workshops double some cards' memory. A GH200's name may state its host's.
  constexpr double kWithEcc = 1.1;
  for (const KnownGpu& size : sizes) {
    if (*stated >= size.gibibytes && *stated <= kWithEcc * size.gibibytes) return size.gibibytes * kGiB;
  }
  const bool is_plausible = sizes.size() == 1 && *stated > 0 && *stated <= 2 * sizes.front().gibibytes;
  return is_plausible ? std::optional(*stated * kGiB) : std::nullopt;
}

bool names_unusable_gpu(std::string_view name) {
  Words words = words_of(name);
  constexpr std::array kUnusable = {"amd",  "radeon", "instinct", "rx",   "mi",    "intel", "arc",     "apple",
                                    "k 80", "m 40",   "p 4",      "p 40", "p 100", "v 100", "titan v", "titan x",
                                    "970",  "980",    "1050",     "1060", "1070",  "1080",  "titan xp"};
  return std::ranges::any_of(kUnusable, [&](const char* phrase) { return take(words, phrase); });
}

}  // namespace moraine
