#include "engine/models/hyperparameters.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace moraine {

int Hyperparameters::count(std::string_view key, int lowest, int highest, std::optional<int> fallback) const {
  const std::string name = read(key);
  int64_t value = 0;
  if (const auto* list = std::get_if<std::vector<int64_t>>(metadata_.find_any(name))) {
    // Ollama gives a layer that has none, such as a recurrent one's KV heads, a count of 0.
    value = list->empty() ? 0 : std::ranges::max(*list);
    const auto agrees = [&](int64_t each) { return each == value || (each == 0 && lowest > 0); };
    if (list->empty() || !std::ranges::all_of(*list, agrees)) {
      reject(key, fmt::format("is {}, expected the same count for every layer", describe(*list)));
    }
  } else {
    value = fallback ? metadata_.get_or<int64_t>(name, *fallback) : metadata_.get<int64_t>(name);
  }
  return in_range(key, value, lowest, highest);
}

const std::vector<int64_t>* Hyperparameters::varying_counts(std::string_view key) const {
  const auto* list = std::get_if<std::vector<int64_t>>(metadata_.find_any(read(key)));
  if (list == nullptr || list->empty()) return nullptr;
  const int64_t largest = std::ranges::max(*list);
  return std::ranges::all_of(*list, [&](int64_t each) { return each == largest || each == 0; }) ? nullptr : list;
}

int Hyperparameters::layer_count(std::string_view key, int layer, int lowest, int highest,
                                 std::optional<int> fallback) const {
  const std::vector<int64_t>* list = varying_counts(key);
  if (list == nullptr) return count(key, lowest, highest, fallback);
  return in_range(key, (*list)[entry_of(key, layer, list->size())], lowest, highest);
}

int Hyperparameters::largest_count(std::string_view key, int lowest, int highest) const {
  const std::vector<int64_t>* list = varying_counts(key);
  return list == nullptr ? count(key, lowest, highest) : in_range(key, std::ranges::max(*list), lowest, highest);
}

size_t Hyperparameters::entry_of(std::string_view key, int layer, size_t entries) const {
  if (std::cmp_less(layer, entries)) return layer;
  if (!extends_lists_ || entries == 0) reject(key, fmt::format("has {} entries, expected one for each layer", entries));
  return entries - 1;
}

int Hyperparameters::in_range(std::string_view key, int64_t value, int lowest, int highest) const {
  if (value < lowest || value > highest) {
    reject(key,
           fmt::format("is {}, expected {}{}", value, lowest, lowest < highest ? fmt::format(" to {}", highest) : ""));
  }
  return static_cast<int>(value);
}

float Hyperparameters::positive(std::string_view key, std::optional<float> fallback) const {
  const auto value = static_cast<float>(fallback ? metadata_.get_or(read(key), 0.0) : metadata_.get<double>(read(key)));
  if (value == 0 && fallback) return *fallback;
  if (!std::isfinite(value) || value <= 0) reject(key, fmt::format("is {}, expected a number above 0", value));
  return value;
}

double Hyperparameters::of_layer(std::string_view key, int layer, std::optional<double> fallback) const {
  const Metadata::Value* stored = metadata_.find_any(read(key));
  if (stored == nullptr && fallback) return *fallback;
  if (stored == nullptr) reject(key, "is missing");
  const auto number = [&]<class T>(const T& value) -> double {
    if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, double>) {
      return static_cast<double>(value);
    } else if constexpr (std::is_same_v<T, std::vector<int64_t>> || std::is_same_v<T, std::vector<double>>) {
      return static_cast<double>(value[entry_of(key, layer, value.size())]);
    } else {
      reject(key, "is not a number, nor a list of numbers");
    }
  };
  return std::visit(number, *stored);
}

std::span<const int64_t> Hyperparameters::list(std::string_view key) const {
  const auto* values = metadata_.find<std::vector<int64_t>>(read(key));
  return values == nullptr ? std::span<const int64_t>() : std::span(*values);
}

std::span<const int64_t> Hyperparameters::layers_in(std::string_view key, int layers) const {
  const std::span<const int64_t> listed = list(key);
  for (const int64_t layer : listed) {
    if (layer < 0 || layer >= layers) reject(key, fmt::format("lists layer {}, expected 0 to {}", layer, layers - 1));
  }
  return listed;
}

std::string Hyperparameters::text(std::string_view key, std::string_view fallback) const {
  const auto* stated = metadata_.find<std::string>(read(key));
  return stated == nullptr || stated->empty() ? std::string(fallback) : *stated;
}

bool Hyperparameters::is_list(std::string_view key) const {
  return std::get_if<std::vector<int64_t>>(metadata_.find_any(full(key))) != nullptr;
}

}  // namespace moraine
