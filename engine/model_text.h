#pragma once

#include <optional>

#include "engine/models/model_file.h"
#include "text/chat_template.h"
#include "text/infill_tokens.h"
#include "text/tokenizer.h"

namespace moraine {

// A model's tokenizer, chat templates and fill-in-the-middle tokens.
class ModelText {
 public:
  // `template_file`, if not empty, replaces the model's template and must be sound. A model whose own template is
  // missing or unusable can still complete text, so that is only reported when the template is asked for.
  ModelText(const ModelFile& model, const std::filesystem::path& template_file);
  // An encoder's, which has no template. `rows` are those of its embedding table.
  ModelText(const Metadata& metadata, int rows);
  ModelText(const ModelText&) = delete;
  ModelText& operator=(const ModelText&) = delete;

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatTemplate& chat_template() const;
  // The template for conversations that have tools. Null unless the file has a separate one.
  const ChatTemplate* tool_template() const { return tool_template_ ? &*tool_template_ : nullptr; }
  const std::optional<InfillTokens>& infill_tokens() const { return infill_tokens_; }

 private:
  Tokenizer tokenizer_;
  std::optional<InfillTokens> infill_tokens_;
  std::optional<ChatTemplate> template_;
  std::optional<ChatTemplate> tool_template_;
  std::string template_fault_ = "the model has no chat template";
};

}  // namespace moraine
