#include "hub/import/encoder_text.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "hub/import/checkpoint_text.h"
#include "hub/import/checkpoint_vocabulary.h"
#include "hub/import/sentence_modules.h"
#include "hub/import/text_splitting.h"
#include "io/crypto.h"

namespace moraine {
namespace {

// One for each row of the embedding matrix.
struct EncoderTokens {
  explicit EncoderTokens(int64_t rows) : texts(rows), types(rows, kUnused) {
    for (int64_t id = 0; id < rows; ++id) texts[id] = fmt::format("[PAD{}]", id);
  }

  // `source` is where the file gives the token.
  void put(const Field& source, int64_t id, const std::string& text) {
    if (id >= std::ssize(texts)) source.refuse(fmt::format("config.json's vocab_size is {}", texts.size()));
    if (types[id] != kUnused) source.refuse(fmt::format("{} has that id too", quote(texts[id])));
    texts[id] = text;
    types[id] = kNormal;
  }

  void put_added(const Field& tokenizer) {
    int64_t inexact = 0;
    tokenizer["added_tokens"].each_item([&](const Field& added) {
      const int64_t id = added["id"].integer64(0, INT32_MAX);
      const std::string& text = added["content"].text();
      if (id >= std::ssize(texts)) {
        return log::warning("the token {} is left out: its id is {}, and the model has {} embeddings", quote(text), id,
                            texts.size());
      }
      const bool is_special = added["special"].boolean_or(false);
      texts[id] = text;
      types[id] = is_special ? kControl : kUserDefined;
      inexact += !is_special && (added["normalized"].boolean_or(true) || added["single_word"].boolean_or(false));
    });
    if (inexact > 0) {
      log::warning(
          "GGUF cannot record that {} added tokens have normalized or single_word set: they will match as spelled",
          inexact);
    }
  }

  std::optional<int64_t> find(std::string_view text) const {
    const auto found = std::ranges::find(texts, text);
    return found == texts.end() ? std::nullopt : std::optional(found - texts.begin());
  }

  std::vector<std::string> texts;
  std::vector<int32_t> types;
};

// The tokens before and after a text.
struct EncoderFrame {
  int64_t first, separator;
};

// A template as a line such as "101 A 102 B:1 102:1". A token type of 0 is not shown.
std::string spell_template(const Field& processor, const Field& pieces) {
  std::vector<std::string> words;
  for (const Field& piece : pieces.items_or_none()) {
    const Field item = piece["Sequence"].or_else(piece["SpecialToken"]);
    const std::string& name = item["id"].text();
    const int64_t type = item["type_id"].integer64(0, INT32_MAX, 0);
    const auto add = [&](const auto& word) {
      words.push_back(type == 0 ? fmt::format("{}", word) : fmt::format("{}:{}", word, type));
    };
    if (piece["Sequence"]) {
      add(name);
    } else {
      for (const Field& id : processor["special_tokens"][name]["ids"].items_or_none()) add(id.integer64(0, INT32_MAX));
    }
  }
  return fmt::format("{}", fmt::join(words, " "));
}

// A file does not say how to frame a pair. That follows from the kind of vocabulary, and the second text has token type
// 1 if the model has such a type, so a reranker that was trained otherwise is refused.
EncoderFrame read_encoder_frame(const Field& tokenizer, const EncoderConfig& config, bool is_unigram) {
  const Field processor = tokenizer["post_processor"];
  const auto id_in = [&](const Field& list, size_t index) {
    const std::vector<Field> items = list.items_or_none();
    if (items.size() != index + 1) list.refuse("expected one token");
    return items[index].integer64(0, config.vocabulary - 1);
  };
  const auto pair_of = [](const EncoderFrame& frame, bool doubles, bool has_types) {
    return fmt::format("{0} A {1}{2} B{3} {1}{3}", frame.first, frame.separator,
                       doubles ? fmt::format(" {}", frame.separator) : "", has_types ? ":1" : "");
  };
  EncoderFrame frame{};
  std::string pair;
  if (const Field type = processor["type"]; type.is("BertProcessing") || type.is("RobertaProcessing")) {
    frame = {id_in(processor["cls"], 1), id_in(processor["sep"], 1)};
    pair = pair_of(frame, type.is("RobertaProcessing"), type.is("BertProcessing"));
  } else if (type.is("TemplateProcessing")) {
    const std::vector<Field> single = processor["single"].items_or_none();
    if (single.size() != 3 || !single[1]["Sequence"]) {
      processor["single"].refuse("expected one token before a text and one after it");
    }
    const auto id_of = [&](const Field& piece) {
      return id_in(processor["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"], 0);
    };
    frame = {id_of(single[0]), id_of(single[2])};
    pair = spell_template(processor, processor["pair"]);
  } else {
    type.refuse("only TemplateProcessing, BertProcessing and RobertaProcessing can be imported for an encoder");
  }
  const std::string wanted = pair_of(frame, is_unigram, config.token_types > 1);
  if (config.is_reranker() && pair != wanted) {
    processor.reject(fmt::format("frames a pair as {}; only {} can be imported", quote(pair), quote(wanted)));
  }
  return frame;
}

// The one step of a normalizer or a pre-tokenizer.
Field only_step(const Field& stage, std::string_view list_key, std::string_view type) {
  const std::vector<Field> steps = steps_of(stage, list_key);
  if (steps.size() != 1 || !steps[0]["type"].is(type)) {
    stage.refuse(fmt::format("with WordPiece, only a {} can be imported", type));
  }
  return steps[0];
}

void describe_wordpiece_rules(GgufHeader& header, const Field& tokenizer, const Field& settings, bool lowers_first) {
  const Field model = tokenizer["model"];
  if (const Field mark = model["continuing_subword_prefix"]; !mark.is("##")) mark.refuse("only ## can be imported");
  if (const Field most = model["max_input_chars_per_word"]; most.integer64(0, INT64_MAX, 100) != 100) {
    log::warning("GGUF cannot record max_input_chars_per_word: a word of over 100 characters will be unknown");
  }
  only_step(tokenizer["pre_tokenizer"], "pretokenizers", "BertPreTokenizer");
  const Field normalizer = only_step(tokenizer["normalizer"], "normalizers", "BertNormalizer");
  // transformers' own classes put tokenizer_config.json's settings over those of tokenizer.json.
  const Field kind = settings["tokenizer_class"];
  const bool is_generic = kind.is("PreTrainedTokenizerFast") || kind.is("TokenizersBackend");
  const auto setting = [&](const char* in_settings, const char* in_normalizer) {
    return is_generic ? normalizer[in_normalizer] : settings[in_settings] | normalizer[in_normalizer];
  };
  for (const Field& flag : {normalizer["clean_text"], setting("tokenize_chinese_chars", "handle_chinese_chars")}) {
    if (!flag.boolean_or(true)) flag.refuse("only true can be imported");
  }
  const bool lowers = setting("do_lower_case", "lowercase").boolean_or(true);
  const bool strips = setting("strip_accents", "strip_accents").boolean_or(lowers);
  header.add_flag("tokenizer.ggml.normalizer.lowercase", lowers || lowers_first);
  if (strips != (lowers || lowers_first)) header.add_flag("tokenizer.ggml.normalizer.strip_accents", strips);
}

// Returns the unknown token.
int64_t read_wordpiece_tokens(const Field& tokenizer, EncoderTokens& tokens) {
  const Field model = tokenizer["model"];
  model["vocab"].each_member(
      [&](const std::string& text, const Field& id) { tokens.put(id, id.integer64(0, INT32_MAX), text); });
  tokens.put_added(tokenizer);
  const std::optional<int64_t> unknown = tokens.find(model["unk_token"].text());
  if (!unknown) model["unk_token"].refuse("it is not in the vocabulary");
  tokens.types[*unknown] = kControl;
  return *unknown;
}

// GGUF marks the pieces that start a word, and not those that continue one.
void mark_word_starts(EncoderTokens& tokens) {
  for (size_t id = 0; id < tokens.texts.size(); ++id) {
    std::string& text = tokens.texts[id];
    if (tokens.types[id] == kControl) continue;
    if (text.starts_with("##")) {
      text.erase(0, 2);
    } else {
      text.insert(0, "▁");
    }
  }
}

// Releases of transformers have spelled SentencePiece's remove_extra_whitespaces in several ways.
void describe_unigram_rules(GgufHeader& header, const Field& tokenizer) {
  if (const Field flag = tokenizer["model"]["byte_fallback"]; flag.boolean_or(false)) {
    flag.refuse("with Unigram, only false can be imported");
  }
  const std::vector<Field> normalizers = steps_of(tokenizer["normalizer"], "normalizers");
  std::string charsmap;
  bool collapses = false, strips = false;
  for (const Field& step : normalizers) {
    const Field type = step["type"];
    if (type.is("Precompiled") && &step == normalizers.data()) {
      const Field encoded = step["precompiled_charsmap"];
      charsmap = from_base64(encoded.text_or(""));
      if (charsmap.empty() && !encoded.is_blank()) encoded.refuse("expected base64");
    } else if (type.is("Replace") && step["pattern"]["Regex"].is(" {2,}") &&
               (step["content"].is(" ") || step["content"].is("▁"))) {
      collapses = true;
    } else if (type.is("Strip")) {
      strips = true;
    } else {
      step.refuse("this normalizer cannot be imported");
    }
  }
  std::vector<Field> cuts = steps_of(tokenizer["pre_tokenizer"], "pretokenizers");
  const bool drops_spaces = !cuts.empty() && cuts[0]["type"].is("WhitespaceSplit");
  if (drops_spaces) cuts.erase(cuts.begin());
  if (cuts.size() != 1 || !cuts[0]["type"].is("Metaspace") || !cuts[0]["replacement"].is("▁") ||
      !cuts[0]["split"].boolean_or(true)) {
    tokenizer["pre_tokenizer"].refuse(
        "with Unigram, only a Metaspace that splits can be imported, alone or after WhitespaceSplit");
  }
  const std::string scheme =
      cuts[0]["add_prefix_space"].boolean_or(true) ? cuts[0]["prepend_scheme"].text_or("always") : "never";
  if (drops_spaces && scheme != "always")
    cuts[0].refuse("after WhitespaceSplit, it must put a space before every word");
  if (strips && !collapses && !drops_spaces)
    tokenizer["normalizer"].refuse("Strip cannot be imported unless runs of spaces collapse too");
  header.add_flag("tokenizer.ggml.add_space_prefix", scheme != "never");
  if (scheme == "first") header.add_text("tokenizer.ggml.metaspace.prepend_scheme", scheme);
  header.add_flag("tokenizer.ggml.remove_extra_whitespaces", collapses || drops_spaces);
  if (!charsmap.empty())
    header.add_list("tokenizer.ggml.precompiled_charsmap", std::vector<uint8_t>(charsmap.begin(), charsmap.end()));
}

// Adds the scores, and returns the unknown token.
int64_t read_unigram_tokens(GgufHeader& header, const Field& tokenizer, EncoderTokens& tokens) {
  constexpr float kUnusedScore = -10000, kLargestScore = 1e30F;
  std::vector<float> scores(tokens.texts.size(), kUnusedScore);
  int64_t count = 0;
  tokenizer["model"]["vocab"].each_item([&](const Field& entry) {
    const std::vector<Field> parts = entry.items(2);
    if (parts.size() != 2) entry.refuse("expected a piece and its score");
    tokens.put(entry, count, parts[0].text());
    scores[count++] = static_cast<float>(parts[1].number(-kLargestScore, kLargestScore));
  });
  if (count == 0) tokenizer["model"]["vocab"].refuse("expected the pieces and their scores");
  tokens.put_added(tokenizer);
  const int64_t unknown = tokenizer["model"]["unk_id"].integer64(0, count - 1);
  tokens.types[unknown] = kUnknown;
  header.add_list("tokenizer.ggml.scores", scores);
  return unknown;
}

// Old files do not name their model's type.
bool is_unigram_model(const Field& model) {
  const std::string type = model["type"].text_or(model["vocab"].is_list() ? "Unigram"
                                                 : model["merges"]        ? "BPE"
                                                                          : "WordPiece");
  if (type != "Unigram" && type != "WordPiece")
    model["type"].refuse("for an encoder, only WordPiece and Unigram can be imported");
  return type == "Unigram";
}

}  // namespace

void describe_encoder_text(GgufHeader& header, const std::filesystem::path& folder, const EncoderConfig& config) {
  const SentenceModules modules = config.is_reranker() ? SentenceModules() : SentenceModules::read(folder);
  if (!config.is_reranker()) header.add_count(fmt::format("{}.pooling_type", config.architecture()), modules.pooling);

  const Field tokenizer = read_tokenizer_json(folder);
  const Field settings = Field::read_if_present(folder / "tokenizer_config.json");
  const bool is_unigram = is_unigram_model(tokenizer["model"]);
  header.add_text("tokenizer.ggml.model", is_unigram ? "t5" : "bert");
  header.add_text("tokenizer.ggml.pre", "default");
  header.add_count("tokenizer.ggml.token_type_count", config.token_types);
  EncoderTokens tokens(config.vocabulary);
  const auto describe_role = [&](std::string_view role, std::optional<int64_t> id) {
    if (id) header.add_count(fmt::format("tokenizer.ggml.{}_token_id", role), *id);
  };
  if (is_unigram) {
    if (modules.lowers_case) {
      bad_input("{}: sentence_bert_config.json's do_lower_case is true; with Unigram, only false can be imported",
                quote(folder.native()));
    }
    describe_unigram_rules(header, tokenizer);
    describe_role("unknown", read_unigram_tokens(header, tokenizer, tokens));
  } else {
    describe_wordpiece_rules(header, tokenizer, settings, modules.lowers_case);
    describe_role("unknown", read_wordpiece_tokens(tokenizer, tokens));
  }

  const EncoderFrame frame = read_encoder_frame(tokenizer, config, is_unigram);
  tokens.types[frame.first] = tokens.types[frame.separator] = kControl;
  describe_role("bos", frame.first);
  describe_role("eos", frame.separator);
  describe_role("seperator", frame.separator);
  describe_role("padding", tokens.find(is_unigram ? "<pad>" : "[PAD]"));
  describe_role("mask", tokens.find(is_unigram ? "<mask>" : "[MASK]"));
  header.add_flag("tokenizer.ggml.add_bos_token", true);
  header.add_flag("tokenizer.ggml.add_eos_token", true);
  header.add_flag("tokenizer.ggml.add_sep_token", is_unigram);  // to llama.cpp: a pair has a second separator

  if (!is_unigram) mark_word_starts(tokens);
  header.add_list("tokenizer.ggml.tokens", tokens.texts);
  header.add_list("tokenizer.ggml.token_type", tokens.types);
}

}  // namespace moraine
