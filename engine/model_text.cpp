#include "engine/model_text.h"

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"

namespace moraine {

ModelText::ModelText(const Metadata& metadata, int rows)
    : tokenizer_(metadata), infill_tokens_(find_infill_tokens(metadata)) {
  if (tokenizer_.size() > rows) {
    metadata.reject("tokenizer.ggml.tokens",
                    fmt::format("has {} tokens, but tensor 'token_embd.weight' has {} rows", tokenizer_.size(), rows));
  }
}

ModelText::ModelText(const ModelFile& model, const std::filesystem::path& template_file)
    : ModelText(model.files.metadata(), model.model->shape().vocabulary) {
  const Metadata& metadata = model.files.metadata();
  if (!template_file.empty()) {
    template_.emplace(read_text(template_file, kMiB), template_file.native(), tokenizer_);
    return;
  }
  if (const auto* source = metadata.find<std::string>("tokenizer.chat_template")) {
    try {
      template_.emplace(*source, "tokenizer.chat_template", tokenizer_);
    } catch (const Error& error) {
      template_fault_ = error.what();
      log::warning("chat will not work until model.chat_template names a template: {}", template_fault_);
    }
  } else {
    log::info("{}: chat will not work until model.chat_template names one", template_fault_);
  }
  constexpr const char* kToolKey = "tokenizer.chat_template.tool_use";
  try {
    if (const auto* source = metadata.find<std::string>(kToolKey))
      tool_template_.emplace(*source, kToolKey, tokenizer_);
  } catch (const Error& error) {
    log::warning("conversations with tools will use the model's default template: {}", error.what());
  }
}

const ChatTemplate& ModelText::chat_template() const {
  if (!template_) bad_input("{}: set model.chat_template to a Jinja file", template_fault_);
  return *template_;
}

}  // namespace moraine
