#include "engine/models/unread_keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/log.h"
#include "engine/models/harmless_keys.h"

namespace moraine {
namespace {

constexpr auto kDescriptiveNamespaces = std::to_array<std::string_view>(
    {"general", "imatrix", "mradermacher", "nicoboss", "quantize", "split", "tokenizer"});

struct UnsupportedNamespace {
  std::string_view name;
  std::string_view meaning;
};

constexpr auto kUnsupportedNamespaces = std::to_array<UnsupportedNamespace>({
    {"adapter", "a LoRA adapter"},
    {"diffusion", "a diffusion model"},
    {"lilicorr", "a draft model's corrector"},
    {"prism", "weights stored in a rotated basis"},
    {"xielu", "the xIELU activation"},
});

std::string_view namespace_of(std::string_view key) { return key.substr(0, key.find('.')); }

// The first few, for a message of one line.
std::string list_of(const std::vector<std::string>& items) {
  constexpr size_t kMostShown = 12;
  const size_t shown = std::min(items.size(), kMostShown);
  const std::string text = fmt::format("{}", fmt::join(items.begin(), items.begin() + shown, ", "));
  return shown == items.size() ? text : fmt::format("{} and {} more", text, items.size() - shown);
}

bool names_tensors(const Metadata::Value& value, const ModelFiles& files) {
  const auto is_tensor = [&](const std::string& name) { return files.find(name) != nullptr; };
  if (const auto* name = std::get_if<std::string>(&value)) return is_tensor(*name);
  const auto* names = std::get_if<std::vector<std::string>>(&value);
  return names != nullptr && std::ranges::any_of(*names, is_tensor);
}

}  // namespace

void refuse_unread_keys(const Hyperparameters& keys, std::string_view architecture) {
  const std::string prefix = fmt::format("{}.", architecture);
  std::vector<std::string> refused;
  for (const auto& [name, value] : keys.metadata().all()) {
    if (!name.starts_with(prefix)) continue;
    const std::string_view key = std::string_view(name).substr(prefix.size());
    if (keys.was_read(key)) continue;
    const KeyVerdict verdict = judge_unread_key(keys.metadata(), architecture, key);
    if (verdict.harmless) continue;
    std::string& entry = refused.emplace_back(fmt::format("{} = {}", quote(name), describe(value)));
    if (!verdict.expected.empty()) entry += fmt::format(" (expected {})", verdict.expected);
  }
  if (refused.empty()) return;
  bad_input("{}: Moraine does not apply {}, and the model may compute something else without {}",
            quote(keys.metadata().source()), list_of(refused), refused.size() == 1 ? "that key" : "those keys");
}

void check_foreign_keys(const ModelFiles& files, std::string_view architecture) {
  std::vector<std::string> refused;
  std::vector<std::string> unknown;
  std::string_view meaning;
  for (const auto& [name, value] : files.metadata().all()) {
    const std::string_view space = namespace_of(name);
    if (space == architecture || std::ranges::count(kDescriptiveNamespaces, space) > 0) continue;
    const auto* unsupported = std::ranges::find(kUnsupportedNamespaces, space, &UnsupportedNamespace::name);
    if (unsupported != kUnsupportedNamespaces.end()) {
      refused.push_back(quote(name));
      meaning = unsupported->meaning;
    } else if (names_tensors(value, files)) {
      refused.push_back(quote(name));
    } else {
      unknown.push_back(quote(name));
    }
  }
  const std::string file = quote(files.path().native());
  if (!refused.empty()) {
    bad_input("{}: Moraine does not support {}, as declared by {}", file,
              meaning.empty() ? "a special treatment of some tensors" : meaning, list_of(refused));
  }
  if (!unknown.empty()) {
    log::warning("{}: ignoring the unknown keys {}; if they change the arithmetic, replies will be wrong", file,
                 list_of(unknown));
  }
}

}  // namespace moraine
