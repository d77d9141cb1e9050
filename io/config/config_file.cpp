#include "io/config/config_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "core/ascii.h"
#include "core/error.h"
#include "io/config/config_keys.h"
#include "io/config/config_units.h"
#include "io/config/toml_file.h"

namespace moraine {
namespace {

std::string to_toml(const toml::node& value) {
  std::ostringstream text;
  text << toml::toml_formatter(value, toml::format_flags::allow_unicode_strings);
  return text.str();
}

// How unlike `key` a mistaken name is. Its section alone is near, and so is its word in another section or none.
size_t unlikeness(const std::string& name, std::string_view key) {
  constexpr size_t kOtherSection = 3;
  const auto word = [](std::string_view dotted) { return dotted.substr(dotted.rfind('.') + 1); };
  return std::min({edit_distance(name, key), 2 * edit_distance(name, key.substr(0, key.find('.'))),
                   kOtherSection + 2 * edit_distance(word(name), word(key))});
}

// A value of the file that should be a key's. An empty table counts as one.
struct Entry {
  std::string name;
  const toml::node* value;
};

constexpr std::string_view kFurther = "models.";

// Only further models have tables within tables.
void add_entries(const std::string& name, const toml::node& node, bool descends, std::vector<Entry>& entries) {
  const toml::table* table = node.as_table();
  if (!descends || !table || table->empty()) return entries.push_back({name, &node});
  for (const auto& [key, value] : *table) {
    const std::string inner = fmt::format("{}.{}", name, key.str());
    add_entries(inner, value, inner.starts_with(kFurther), entries);
  }
}

std::vector<Entry> entries_in_file_order(const toml::table& root) {
  std::vector<Entry> entries;
  for (const auto& [section, node] : root) add_entries(std::string(section), node, true, entries);
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    const toml::source_position start = entry.value->source().begin;
    return std::pair(start.line, start.column);
  });
  return entries;
}

// What the text after "KEY=" may mean, best first: TOML, a list whose quotes the shell took, and a bare string.
// A secret may itself be in brackets, so it takes a comma to make it such a list.
toml::array readings(std::string_view text, bool is_secret) {
  toml::array result;
  try {
    const toml::table parsed = toml::parse(fmt::format("value = {}", text));
    if (parsed.size() == 1) result.push_back(*parsed.get("value"));
    if (!result.empty() && (result[0].is_string() || result[0].is_array())) return result;
  } catch (const toml::parse_error&) {
    const bool may_be_list = !is_secret || text.find(',') != std::string_view::npos;
    if (may_be_list && text.starts_with('[') && text.ends_with(']')) {
      toml::array words;
      for (const std::string_view word : ascii::split(text.substr(1, text.size() - 2), ',')) {
        words.push_back(ascii::trim(word));
      }
      result.push_back(std::move(words));
    }
  }
  result.push_back(text);
  return result;
}

class Loader {
 public:
  // The defaults that a Config cannot state by itself depend on the environment.
  Loader() : keys_(config_keys(config_)) {
    const ConfigKey& key = find("kv.dir", "");
    key.field.store(toml::value(key.fallback), {});
  }

  explicit Loader(Config config) : config_(std::move(config)), keys_(config_keys(config_)) {}

  void read(const std::filesystem::path& file) {
    const toml::table root = parse_toml_file(file);
    for (const auto& [name, value] : entries_in_file_order(root)) {
      if (value->is_table() && is_section(name)) continue;
      const std::string where = fmt::format("{} line {}", quote(file.native()), value->source().begin.line);
      if (value->is_table() && name.starts_with(kFurther)) {
        if (!name.ends_with(".sampling")) further(name.substr(kFurther.size()), where);
        continue;
      }
      if (name + "." == kFurther || (name.starts_with("model.") && value->is_table() && !find_in(keys_, name))) {
        bad_input("{}: each further model is a section of its own, written [models.NAME]", where);
      }
      with_key(name, where, [&, &given = *value](const ConfigKey& key) {
        if (!key.field.store(given, file.parent_path())) refuse(key, given, where);
      });
    }
  }

  void set(std::string_view setting) {
    const size_t equals = setting.find('=');
    if (equals == std::string_view::npos) bad_input("--set {}: expected KEY=VALUE", quote(setting));
    with_key(std::string(ascii::trim(setting.substr(0, equals))), "--set", [&](const ConfigKey& key) {
      const toml::array values = readings(ascii::trim(setting.substr(equals + 1)), key.secret);
      if (std::none_of(values.begin(), values.end(),
                       [&](const toml::node& value) { return key.field.store(value, {}); })) {
        refuse(key, values.front(), "--set");
      }
    });
  }

  const Config& result() const { return config_; }

 private:
  bool is_section(const std::string& name) const {
    return name + "." == kFurther ||
           std::ranges::any_of(keys_, [&](const ConfigKey& key) { return key.name.starts_with(name + "."); });
  }

  Config::Further& further(const std::string& key, std::string_view where) {
    Config check;
    if (!find_in(config_keys(check), "model.name")->field.store(toml::value(key), {}) || !check.model.name) {
      bad_input("{}: {} is no name for a model; expected 1 to 256 bytes on one line", where, quote(key));
    }
    const auto found = std::ranges::find(config_.models, key, &Config::Further::key);
    return found != config_.models.end() ? *found : config_.models.emplace_back(Config::Further{key});
  }

  // A further model's keys are "models.NAME.KEY" and "models.NAME.sampling.KEY", where NAME may have dots of its own.
  void with_key(const std::string& name, std::string_view where, const std::function<void(const ConfigKey&)>& store) {
    if (!name.starts_with(kFurther)) return store(find(name, where));
    constexpr std::string_view kSampling = ".sampling";
    const size_t dot = name.rfind('.');
    if (dot < kFurther.size())
      bad_input("{}: {} names no key; expected a key such as {}.path", where, quote(name), name);
    std::string model = name.substr(kFurther.size(), dot - kFurther.size());
    const bool samples = model.ends_with(kSampling);
    if (samples) model.resize(model.size() - kSampling.size());

    Config::Further& target = further(model, where);
    Config own{.model = target.model, .sampling = target.sampling};
    std::vector<ConfigKey> keys = config_keys(own);
    const std::string_view section = samples ? "sampling." : "model.";
    const std::string word = name.substr(dot + 1);
    if (!samples && find_in(keys, "sampling." + word)) {
      bad_input("{}: unknown key {}; did you mean {}{}.sampling.{}?", where, quote(name), kFurther, model, word);
    }
    std::erase_if(keys, [&](const ConfigKey& key) { return !key.name.starts_with(section); });
    const ConfigKey* key = find_in(keys, std::string(section) + word);
    if (key == nullptr) {
      std::vector<std::string_view> words(keys.size());
      std::ranges::transform(keys, words.begin(),
                             [&](const ConfigKey& each) { return each.name.substr(section.size()); });
      bad_input("{}: unknown key {}; that section takes {}", where, quote(name), fmt::join(words, ", "));
    }
    ConfigKey renamed = *key;
    renamed.name = name;
    store(renamed);
    target.model = own.model;
    target.sampling = own.sampling;
  }

  static const ConfigKey* find_in(const std::vector<ConfigKey>& keys, std::string_view name) {
    const auto found = std::ranges::find(keys, name, &ConfigKey::name);
    return found == keys.end() ? nullptr : &*found;
  }

  const ConfigKey& find(const std::string& name, std::string_view where) const {
    if (const ConfigKey* key = find_in(keys_, name)) return *key;
    const std::string lower = ascii::lower(name);
    const auto nearest =
        std::ranges::min_element(keys_, {}, [&](const ConfigKey& key) { return unlikeness(lower, key.name); });
    bad_input("{}: unknown key {}; did you mean {}?", where, quote(name), nearest->name);
  }

  [[noreturn]] static void refuse(const ConfigKey& key, const toml::node& value, std::string_view where) {
    const std::string found = key.secret          ? "not usable"
                              : value.is_table()  ? "a table"
                              : value.is_string() ? "the string " + quote(value.as_string()->get())
                                                  : quote(to_toml(value));
    if (!key.secret && has_ambiguous_comma(value.value_or(std::string_view()))) {
      bad_input("{}: {} is {}; {}", where, key.name, found, kCommaAdvice);
    }
    bad_input("{}: {} is {}; expected {}", where, key.name, found, key.field.expected);
  }

  Config config_;
  std::vector<ConfigKey> keys_;  // bound to config_
};

}  // namespace

Config load_config(const std::filesystem::path& file, const std::vector<std::string>& settings) {
  Loader loader;
  if (!file.empty()) loader.read(file);
  for (const std::string& setting : settings) loader.set(setting);
  for (const Config::Further& further : loader.result().models) {
    if (further.model.path.empty())
      bad_input("the model {} has no path: set models.{}.path", quote(further.key), further.key);
  }
  return loader.result();
}

Config with_settings(Config config, const std::vector<std::string>& settings) {
  Loader loader(std::move(config));
  for (const std::string& setting : settings) loader.set(setting);
  return loader.result();
}

std::string default_config_text() {
  std::string text =
      R"(# Moraine's configuration, with every key at its default. Use it with --config FILE; --set KEY=VALUE wins over it.
# A size is "auto", a number of bytes, "512MiB", "1.5 GB", or "40%" of what is available; 0 turns a tier off.
# A relative path starts from this file's folder, and ~ is your home folder.
)";
  Config config;
  std::string_view section;
  for (const ConfigKey& key : config_keys(config)) {
    const size_t dot = key.name.find('.');
    if (section != key.name.substr(0, dot)) {
      section = key.name.substr(0, dot);
      text += fmt::format("\n[{}]\n", section);
    }
    text += fmt::format("# {}\n{} = {}\n", key.help, key.name.substr(dot + 1),
                        key.fallback_is_toml ? key.fallback : to_toml(toml::value(key.fallback)));
  }
  return text + R"(
# Any number of further models, which `moraine serve` serves under these names. Each takes the keys of [model].
# [models.nomic-embed-text]
# path = "nomic-embed-text-v1.5.Q8_0.gguf"
# [models.small.sampling] takes the keys of [sampling], for a model named "small".
)";
}

std::vector<KeyOutline> key_outlines() {
  Config config;
  std::vector<KeyOutline> outlines;
  for (const ConfigKey& key : config_keys(config)) {
    KeyOutline outline{std::string(key.name), std::string(key.help), {}, key.field.expected == kExpectsPath};
    const std::vector<std::string_view> parts = ascii::split(key.field.expected, '"');
    for (size_t i = 1; i < parts.size(); i += 2) {
      const bool is_word = parts[i].find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
      if (is_word) outline.words.emplace_back(parts[i]);
    }
    outlines.push_back(std::move(outline));
  }
  return outlines;
}

}  // namespace moraine
