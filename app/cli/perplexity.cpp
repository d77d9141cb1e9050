#include <cmath>

#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/generations.h"
#include "core/log.h"
#include "core/units.h"
#include "core/utf8.h"
#include "engine/divergence.h"
#include "engine/models/model_file.h"
#include "io/config/config_file.h"
#include "io/file/file.h"
#include "io/file/user_folders.h"
#include "io/json.h"
#include "text/tokenizer.h"

namespace moraine::cli {
namespace {

constexpr int kLongestWindow = 8192;  // unless model.context says otherwise
constexpr size_t kLongestText = 64 * kMiB;

using Window = std::vector<TokenId>;

struct Score {
  double perplexity = 0;
  int64_t tokens = 0;
};

// What a model's headers say of text.
struct Reader {
  explicit Reader(const Config& config) : file(config.model.path), tokenizer(file.files.metadata()) {}

  ModelFile file;
  Tokenizer tokenizer;
};

std::string read_corpus(const std::filesystem::path& path) {
  if (path.extension() == ".gguf") bad_input("{} is no text: the order is MODEL, then TEXTFILE", quote(path.native()));
  std::string text = read_text(path, kLongestText);
  if (const size_t valid = valid_utf8_prefix(text); valid < text.size()) {
    bad_input("{} is not UTF-8 at byte {}", quote(path.native()), valid);
  }
  return text;
}

// The reference has the model's settings, but KV in f16 unless `other` is another kv.type.
Config reference_for(Config config, const std::string& other) {
  config.kv.type = "f16";
  if (other == "kv.type=f16" || other == "kv.type=q8_0") return with_settings(std::move(config), {other});
  if (other.starts_with("kv."))
    bad_input("--against is {}; expected a model, kv.type=f16 or kv.type=q8_0", quote(other));
  config.model.path = other;
  locate_for_loading(config);
  return config;
}

void require_same_vocabulary(const Tokenizer& own, const Tokenizer& other) {
  for (TokenId token = 0; token < std::min(own.size(), other.size()); ++token) {
    if (own.piece(token) == other.piece(token)) continue;
    bad_input("--against needs a model with the same vocabulary, but token {} is {} in one and {} in the other", token,
              quote(to_valid_utf8(own.piece(token))), quote(to_valid_utf8(other.piece(token))));
  }
}

// A window's first token is not scored, so it is BOS, or without one the last token of the window before.
std::vector<Window> cut_into_windows(std::span<const TokenId> text, std::optional<TokenId> bos, int length) {
  std::vector<Window> windows;
  for (size_t next = bos ? 0 : 1; next < text.size(); next += length - 1) {
    Window& window = windows.emplace_back(1, bos ? *bos : text[next - 1]);
    const auto scored = text.subspan(next, std::min<size_t>(length - 1, text.size() - next));
    window.insert(window.end(), scored.begin(), scored.end());
  }
  return windows;
}

Score score(Config config, std::span<const Window> windows, const std::function<void(std::span<const float>)>& watch) {
  config.model.context = static_cast<int>(windows.front().size()) + 1;
  config.server.parallel = 1;
  config.speculation = {.drafter = "off"};
  if (config.kv.disk.kind == Size::Kind::kAuto) config.kv.disk = {Size::Kind::kBytes, 0};
  Engine engine(config);

  Score total;
  double logprobs = 0;
  for (size_t done = 0; const Window& window : windows) {
    Generations generations(
        engine, {{.prompt = window, .max_tokens = 0, .top_logprobs = 0, .scores_prompt = true, .watch_logits = watch}},
        Generations::Wake::kOnFinish);
    while (!generations.done()) {
      generations.wakeup().wait();
      for (const Generations::Event& event : generations.take()) {
        if (!event.of_prompt) continue;
        logprobs += event.token.value().logprob;
        ++total.tokens;
      }
    }
    total.perplexity = std::exp(-logprobs / static_cast<double>(total.tokens));
    if (++done < windows.size())
      log::info("window {} of {}: perplexity {:.4f} so far", done, windows.size(), total.perplexity);
  }
  return total;
}

}  // namespace

void perplexity_command(const PerplexityOptions& options) {
  const std::string text = read_corpus(options.text_file);
  const Config config = load(options);
  const std::optional<Config> reference =
      options.against ? std::optional(reference_for(config, *options.against)) : std::nullopt;

  std::vector<Window> windows;
  int vocabulary = 0;
  {
    const Reader own(config);
    int context = std::min(own.file.model->shape().trained_context, kLongestWindow + 1);
    vocabulary = own.tokenizer.size();
    if (reference) {
      const Reader other(*reference);
      require_same_vocabulary(own.tokenizer, other.tokenizer);
      context = std::min(context, other.file.model->shape().trained_context);
      vocabulary = std::min(vocabulary, other.tokenizer.size());
    }
    context = config.model.context.value_or(context);
    if (context < 3) bad_input("model.context is {}, which leaves no token to score", context);
    windows = cut_into_windows(own.tokenizer.encode(text),
                               own.tokenizer.adds_bos() ? own.tokenizer.bos() : std::nullopt, context - 1);
    if (windows.empty()) bad_input("{} has too little text to score", quote(options.text_file));
  }

  std::optional<Divergence> divergence;
  std::optional<Score> of_reference;
  if (reference) {
    divergence.emplace(cache_folder(), vocabulary);
    of_reference =
        score(*reference, windows, [&](std::span<const float> logits) { divergence->add_reference(logits); });
    divergence->rewind();
  }
  const Score own = score(config, windows, [&](std::span<const float> logits) {
    if (divergence) divergence->compare(logits);
  });

  Json result = {{"perplexity", own.perplexity}, {"tokens", own.tokens}, {"window", windows.front().size()}};
  std::string lines = fmt::format("Perplexity     {:.4f}, over {} tokens in {} of up to {}\n", own.perplexity,
                                  own.tokens, format_count(windows.size(), "window"), windows.front().size());
  if (divergence && of_reference) {
    result.update({{"kl_divergence", divergence->mean()},
                   {"top_agreement", divergence->top_agreement()},
                   {"reference_perplexity", of_reference->perplexity}});
    lines += fmt::format("Reference      {:.4f}\nKL divergence  {:.6f} nats a token\nSame top token {:.1f}%\n",
                         of_reference->perplexity, divergence->mean(), 100 * divergence->top_agreement());
  }
  print(options.json ? to_text(result, 2) + "\n" : lines);
}

}  // namespace moraine::cli
