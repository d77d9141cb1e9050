#include "hub/import/checkpoint_text.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/units.h"
#include "hub/import/checkpoint_vocabulary.h"
#include "hub/import/text_splitting.h"
#include "io/config/sampling_keys.h"
#include "io/file/file.h"

namespace moraine {
namespace {

namespace fs = std::filesystem;

// The tokens that the post-processor puts around a text.
struct Frame {
  bool stated = false;
  std::optional<int32_t> before, after;
};

Frame read_frame(const Field& tokenizer, int64_t tokens) {
  Frame frame;
  for (const Field& step : steps_of(tokenizer["post_processor"], "processors")) {
    if (step["type"].text() == "ByteLevel") continue;  // it only trims offsets
    if (step["type"].text() != "TemplateProcessing") step["type"].refuse("this post-processor cannot be imported");
    frame.stated = true;
    std::optional<int32_t>* side = &frame.before;
    for (const Field& piece : step["single"].items_or_none()) {
      if (piece["Sequence"]) {
        side = &frame.after;
        continue;
      }
      const std::vector<Field> ids = step["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"].items_or_none();
      if (*side || ids.size() != 1) step["single"].refuse("GGUF allows one token before a text and one after it");
      *side = ids[0].integer64(0, tokens - 1);
    }
  }
  return frame;
}

// An id, or a list of them. Those outside the vocabulary, such as -1, mean none.
std::vector<int32_t> ids_in(const Field& node, int64_t tokens) {
  std::vector<int32_t> ids;
  for (const Field& item : node.is_list() ? node.items_or_none() : std::vector{node}) {
    const int64_t id = item.integer64(INT32_MIN, UINT32_MAX, -1);
    if (id >= 0 && id < tokens) ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

// `ends` has the file's own EOS first. llama.cpp stops at two more ids, and Ollama at the whole list.
void describe_ends(GgufHeader& header, const std::vector<int32_t>& ends) {
  constexpr std::array kKeys = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                "tokenizer.ggml.eom_token_id"};
  for (size_t i = 0; i < std::min(ends.size(), kKeys.size()); ++i) header.add_count(kKeys[i], ends[i]);
  if (ends.size() > 1) header.add_list("tokenizer.ggml.eos_token_ids", ends);
}

void describe_roles(GgufHeader& header, const fs::path& folder, const Field& config, const Field& settings,
                    const CheckpointVocabulary& vocabulary, const Frame& frame) {
  const Field names = Field::read_if_present(folder / "special_tokens_map.json");
  const Field generation = Field::read_if_present(folder / "generation_config.json");
  const auto numbered = [&](const std::string& role) {
    return ids_in(generation[role + "_token_id"].or_else(config[role + "_token_id"]), vocabulary.size());
  };
  const auto id_of = [&](const std::string& role) -> std::optional<int32_t> {
    const Field name = settings[role + "_token"].or_else(names[role + "_token"]);
    if (const auto id = name ? vocabulary.find((name.is_text() ? name : name["content"]).text()) : std::nullopt) {
      return id;
    }
    const std::vector<int32_t> ids = numbered(role);
    return ids.empty() ? std::nullopt : std::optional(ids.front());
  };
  const auto describe = [&](std::string_view role, std::optional<int32_t> id) {
    if (id) header.add_count(fmt::format("tokenizer.ggml.{}_token_id", role), *id);
  };
  describe("bos", frame.before ? frame.before : id_of("bos"));
  describe("unknown", id_of("unk"));
  describe("padding", id_of("pad"));

  std::vector<int32_t> ends;
  const auto add_end = [&](std::optional<int32_t> id) {
    if (id && std::ranges::find(ends, *id) == ends.end()) ends.push_back(*id);
  };
  add_end(frame.after);
  add_end(id_of("eos"));
  std::ranges::for_each(numbered("eos"), add_end);
  describe_ends(header, ends);

  const auto adds = [&](std::string_view key, std::optional<int32_t> framed) {
    header.add_flag(fmt::format("tokenizer.ggml.{}", key),
                    frame.stated ? framed.has_value() : settings[key].boolean_or(false));
  };
  adds("add_bos_token", frame.before);
  adds("add_eos_token", frame.after);
}

// The values that the publisher recommends. As in llama.cpp's converter, `do_sample` is not read.
void describe_sampling(GgufHeader& header, const Field& generation) {
  for (const SamplingKey& key : kSamplingKeys) {
    if (key.gguf_name.empty()) continue;
    const Field stated = generation[key.gguf_name].or_else(generation[key.checkpoint_name]);
    if (!stated) continue;
    const std::optional<double> value = stated.number_or_none();
    if (!value || !key.takes(*value)) stated.refuse("expected " + key.expected());
    const std::string name = fmt::format("{}{}", kGgufSamplingPrefix, key.gguf_name);
    if (key.is_whole) {
      header.add_integer(name, static_cast<int32_t>(*value));
    } else {
      header.add_real(name, *value);
    }
  }
}

// The checkpoint's chat templates, by name.
std::map<std::string, std::string> read_templates(const fs::path& folder, const Field& settings) {
  const fs::path own_file = folder / "chat_template.jinja";
  if (std::error_code error; exists(symlink_status(own_file, error))) return {{"default", read_text(own_file, kMiB)}};
  const Field stated =
      settings["chat_template"].or_else(Field::read_if_present(folder / "chat_template.json")["chat_template"]);
  if (stated.is_text()) return {{"default", stated.text()}};
  std::map<std::string, std::string> templates;
  for (const Field& entry : stated.items_or_none()) templates[entry["name"].text()] = entry["template"].text();
  return templates;
}

}  // namespace

Field read_tokenizer_json(const fs::path& folder) {
  Field tokenizer = Field::read_if_present(folder / "tokenizer.json");
  if (!tokenizer) {
    bad_input("{} has no tokenizer.json: transformers writes one when it saves the model's tokenizer",
              quote(folder.native()));
  }
  return tokenizer;
}

void describe_text(GgufHeader& header, const fs::path& folder, const Field& config, int64_t rows) {
  const Field tokenizer = read_tokenizer_json(folder);
  const Field settings = Field::read_if_present(folder / "tokenizer_config.json");
  const CheckpointVocabulary vocabulary(tokenizer, settings, rows);
  vocabulary.describe(header);
  describe_roles(header, folder, config, settings, vocabulary, read_frame(tokenizer, rows));
  describe_sampling(header, Field::read_if_present(folder / "generation_config.json"));
  for (const auto& [name, source] : read_templates(folder, settings)) {
    if (name == "default") header.add_text("tokenizer.chat_template", source);
    if (name == "tool_use") header.add_text("tokenizer.chat_template.tool_use", source);
  }
}

}  // namespace moraine
