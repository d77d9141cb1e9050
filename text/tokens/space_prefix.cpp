#include "text/tokens/space_prefix.h"

#include "core/error.h"
#include "io/gguf/gguf_metadata.h"

namespace moraine {

SpacePrefix read_space_prefix(const Metadata& metadata, bool by_default) {
  constexpr std::string_view kKey = "tokenizer.ggml.metaspace.prepend_scheme";
  const bool adds = metadata.get_or("tokenizer.ggml.add_space_prefix", by_default);
  const std::string* scheme = metadata.find<std::string>(kKey);
  if (!scheme) return {.at_start = adds, .after_special = adds};
  if (*scheme != "always" && *scheme != "first" && *scheme != "never") {
    metadata.reject(kKey, fmt::format("is {}, expected 'always', 'first' or 'never'", quote(*scheme)));
  }
  return {
      .at_start = adds && *scheme != "never", .after_special = adds && *scheme == "always", .doubles_at_start = false};
}

}  // namespace moraine
