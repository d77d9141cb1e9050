#include "app/api/choices_writer.h"
#include "app/api/openai_request.h"
#include "app/chat/preparer.h"
#include "core/utf8.h"
#include "text/tokenizer.h"

// OpenAI's /v1/completions.
namespace moraine::api {
namespace {

using chat::Part;
using chat::Reply;
using Change = chat::Update::Change;

// What a choice repeats of its prompt.
struct Echo {
  std::string text;
  size_t scored_tokens = 0;  // all of the prompt's, if they are scored
  TokenId first_token = 0;
};

size_t count_characters(std::string_view bytes) {
  return bytes.size() - std::ranges::count_if(bytes, is_utf8_continuation);
}

// Finds where each token of a choice starts in the choice's text: the scored tokens of its prompt, then those
// generated. A token that starts inside a character has that character's offset.
class TextOffsets {
 public:
  uint32_t next(const Tokenizer& tokenizer, const Echo& echo, TokenId token) {
    const bool of_prompt = tokens_ < echo.scored_tokens;
    if (tokens_++ == echo.scored_tokens) {
      characters_ = count_characters(echo.text);
      joiner_ = Utf8Joiner();
    }
    const std::string_view piece = tokenizer.piece(token);
    const std::string_view spelled = of_prompt ? take_from(echo.text, piece, tokenizer.is_control(token))
                                     : tokenizer.is_control(token) ? ""
                                                                   : piece;
    const bool starts_character = !spelled.empty() && !is_utf8_continuation(spelled.front());
    if (starts_character) characters_ += count_characters(joiner_.finish());  // An unfinished one became U+FFFD.
    return static_cast<uint32_t>(std::exchange(characters_, characters_ + count_characters(joiner_.push(spelled))));
  }

 private:
  // The tokenizer adds a BOS, and SentencePiece a space, which the prompt's text does not have.
  std::string_view take_from(std::string_view text, std::string_view piece, bool is_control) {
    const std::string_view rest = text.substr(bytes_);
    size_t size = piece.size();
    if (!rest.starts_with(piece)) size = is_control ? 0 : size - (piece.starts_with(' ') ? 1 : 0);
    const std::string_view spelled = rest.substr(0, size);
    bytes_ += spelled.size();
    return spelled;
  }

  size_t tokens_ = 0;
  size_t bytes_ = 0;       // of the echo that its tokens so far have spelled
  size_t characters_ = 0;  // that are whole
  Utf8Joiner joiner_;
};

class CompletionWriter final : public ChoicesWriter {
 public:
  // `echoes` has one entry for each prompt.
  CompletionWriter(const Call& call, const Json& body, const chat::Options& options, std::vector<Echo> echoes)
      : ChoicesWriter(call, {"cmpl-", "text_completion", "text_completion"}, body, options),
        choices_(options.choices),
        echoes_(std::move(echoes)) {
    for (size_t index = 0; index < choices_ * echoes_.size(); ++index) {
      if (echo_of(index).scored_tokens > 0) unsent_logprobs(index).add_unscored(echo_of(index).first_token);
    }
  }

  WriterMemory memory(bool streams) const override {
    constexpr size_t kPassingCopies = 4;
    WriterMemory kept = ChoicesWriter::memory(streams);
    for (const Echo& echo : echoes_) kept.bytes += (kPassingCopies + (streams ? 0 : choices_)) * echo.text.size();
    return kept;
  }

 private:
  Json open_choice(size_t index) override {
    const std::string& text = echo_of(index).text;
    return text.empty() ? Json() : Json{{"text", text}};
  }

  Json describe_update(const Reply& /*reply*/, const chat::Update& update) override {
    std::string text;
    for (const Change& change : update.changes) text += change.text;
    return {{"text", text}};
  }

  Json describe_reply(const Reply& reply, size_t index) override {
    return {{"text", echo_of(index).text + reply.text(Part::Kind::kText)}};
  }

  Json arrange_logprobs(size_t index, LogprobList list) override {
    std::vector<uint32_t> offsets;
    list.for_each([&](const LogprobList::Entry& entry) {
      offsets.push_back(offsets_[index].next(tokenizer(), echo_of(index), entry.token.id));
    });
    return list.take_columns(offsets);
  }

  const Echo& echo_of(size_t index) const { return echoes_[index / choices_]; }

  size_t choices_;  // for each prompt
  std::vector<Echo> echoes_;
  std::array<TextOffsets, kMostChoices> offsets_;
};

}  // namespace

void create_completion(const Call& call) {
  serve(call, [&](const Json& body) -> Job {
    CompletionRequest request = read_completion_request(body, call.model.settings());
    const Tokenizer& tokenizer = call.model.engine().tokenizer();
    std::vector<std::vector<TokenId>> prompts;
    std::vector<Echo> echoes;
    for (Input& prompt : request.prompts) {
      const std::string* text = std::get_if<std::string>(&prompt);
      // This route's callers write the whole prompt, markers included.
      const std::vector<TokenId>& tokens = prompts.emplace_back(
          text ? tokenizer.encode(*text, {.add_special = request.add_special, .parse_control = true})
               : std::move(std::get<std::vector<TokenId>>(prompt)));
      if (tokens.empty()) throw FieldError("prompt", "'prompt' is empty, and this model has no start token");
      check_fits(tokens, call.model.engine().info().context);
      Echo& echo = echoes.emplace_back();
      if (!request.echo) continue;
      echo = {.text = text ? *text : tokenizer.decode(tokens),
              .scored_tokens = request.options.generation.scores_prompt ? tokens.size() : 0,
              .first_token = tokens.front()};
      Supervisor::keep(echo.text.capacity());
    }
    return {std::make_unique<CompletionWriter>(call, body, request.options, std::move(echoes)), request.options.stream,
            call.model.preparer().completions(prompts, request.options)};
  });
}

}  // namespace moraine::api
