#include "engine/models/ollama_layout.h"

#include "core/error.h"

namespace moraine {

void refuse_ollama_layout(const ModelFiles& files, const std::string& architecture) {
  const auto has = [&](const std::string& key) { return files.metadata().find_any(key) != nullptr; };
  const bool renamed = architecture == "gptoss" || architecture == "glm4moelite";
  const bool with_vision = has(architecture + ".vision.block_count");
  const bool own_rope = architecture == "gemma3" && !has("gemma3.rope.freq_base") &&
                        (has("gemma3.rope.global.freq_base") || has("tokenizer.ggml.add_padding_token"));
  // `ollama create` drops the linear scaling that gives Gemma 3 its long context.
  const auto* context = std::get_if<int64_t>(files.metadata().find_any("gemma3.context_length"));
  const bool lost_scaling = has("gemma3.rope.local.freq_base") && !has("gemma3.rope.scaling.type") &&
                            context != nullptr && *context >= 131072;
  if (renamed || with_vision || own_rope || lost_scaling || files.find("blk.0.ssm_dt") != nullptr) {
    bad_input(
        "{} holds {} in Ollama's own layout, which Moraine does not read; take a GGUF of it from Hugging Face, "
        "as hf:ORG/REPO[:QUANT]",
        quote(files.path().native()), quote(architecture));
  }
}

}  // namespace moraine
