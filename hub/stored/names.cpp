#include "hub/stored/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <regex>

#include "core/ascii.h"
#include "core/error.h"
#include "io/config/model_reference.h"

namespace moraine::hub {
namespace {

std::string without_decoration(std::string_view name) {
  constexpr std::string_view kDefaultTag = ":latest";
  if (name.starts_with(kHubScheme)) name.remove_prefix(kHubScheme.size());
  if (name.ends_with(kDefaultTag)) name.remove_suffix(kDefaultTag.size());
  return ascii::lower(name);
}

}  // namespace

const Holding* find_holding(std::span<const Holding> holdings, std::string_view name) {
  const std::string wanted = without_decoration(name);
  const size_t colon = wanted.find(':');
  const std::string repository = wanted.substr(0, colon);
  const std::filesystem::path place = place_of(name);

  std::vector<const Holding*> found, in_repository;
  for (const Holding& holding : holdings) {
    const std::string own = ascii::lower(holding.model.name);
    if (own == wanted || own == ascii::lower(name)) return &holding;
    const bool is_in_repository = !repository.empty() && ascii::lower(holding.repository) == repository;
    if (is_in_repository) in_repository.push_back(&holding);
    const bool has_quant = colon == std::string::npos
                               ? !holding.is_partial()
                               : std::ranges::count(holding.quants, wanted.substr(colon + 1)) > 0;
    const bool has_path = std::ranges::count(holding.revisions, place, place_of) > 0;
    const bool is_namesake = own.starts_with(wanted + "~");
    if ((is_in_repository && has_quant) || has_path || is_namesake) found.push_back(&holding);
  }
  // A first download that was cut short goes by the name that it was asked for.
  if (found.empty() && in_repository.size() == 1 && in_repository.front()->is_partial()) return in_repository.front();
  if (found.size() <= 1) return found.empty() ? nullptr : found.front();

  std::vector<std::string> choices;
  choices.reserve(found.size());
  for (const Holding* holding : found) choices.push_back(quote(holding->model.name));
  bad_input("{} matches {} models; name one of {}", quote(name), found.size(), fmt::join(choices, ", "));
}

// The patterns admit only what a shell reads as one word, so the advice can be pasted.
std::string advice_for_name(std::string_view name) {
  constexpr size_t kLongest = 300;
  static const std::regex kHubPage(R"((?:https?://)?(?:hf|huggingface)\.co/(\w[\w.-]*/\w[\w.-]*))"
                                   R"((?:/(?:blob|resolve)/main/([\w./-]+)(?:\?.*)?|:([\w.-]+)|/tree/main|/)?)");
  static const std::regex kRepository(R"((\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?)");
  static const std::regex kOllamaName(R"(\w[\w.-]*(?::[\w.-]+)?)");
  if (name.size() > kLongest) return {};
  const std::string text(name);
  const bool is_file_name = ascii::lower(text).ends_with(".gguf") && text.find(':') == std::string::npos;

  std::smatch match;
  if (std::regex_match(text, match, kHubPage) || (!is_file_name && std::regex_match(text, match, kRepository))) {
    const std::string quant = match.str(2) + match.str(3);
    return fmt::format("for the model on Hugging Face, write hf:{}{}", match.str(1),
                       quant.empty() || quant == "latest" ? "" : ":" + quant);
  }
  if (is_file_name || !std::regex_match(text, kOllamaName)) return {};
  return fmt::format(
      "if Ollama has downloaded it, write ollama:{}, and otherwise name a GGUF repository on Hugging "
      "Face, as hf:ORG/REPO[:QUANT]",
      text);
}

}  // namespace moraine::hub
