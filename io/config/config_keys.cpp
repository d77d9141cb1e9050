#include "io/config/config_keys.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/ascii.h"
#include "core/ops/batch.h"
#include "io/config/config_units.h"
#include "io/config/model_reference.h"
#include "io/config/sampling_keys.h"
#include "io/config/toml_file.h"
#include "io/file/user_folders.h"

namespace moraine {
namespace {

namespace fs = std::filesystem;

// A field for `target` from a function that turns a value into an optional of its type.
template <class T, class Parse>
ConfigField field(T& target, std::string expected, const Parse& parse) {
  return {std::move(expected), [&target, parse](const toml::node& value, const fs::path&) {
            const auto parsed = parse(value);
            if (!parsed) return false;
            const auto& result = *parsed;
            target = result;
            return true;
          }};
}

std::optional<std::string> as_text(const toml::node& value) {
  std::optional<std::string> text = value.value_exact<std::string>();
  if (text && text->find('\0') != std::string::npos) return std::nullopt;
  return text;
}

bool is_word(const toml::node& value, std::string_view word) {
  return ascii::lower(as_text(value).value_or("")) == word;
}

// A lone value stands for a list of one.
std::vector<const toml::node*> as_list(const toml::node& value) {
  if (!value.is_array()) return {&value};
  std::vector<const toml::node*> items;
  for (const toml::node& item : *value.as_array()) items.push_back(&item);
  return items;
}

template <class T>
ConfigField or_auto(std::optional<T>& target, ConfigField explicit_value) {
  return {"\"auto\" or " + explicit_value.expected,
          [&target, store = std::move(explicit_value.store)](const toml::node& value, const fs::path& folder) {
            if (!is_word(value, "auto")) return store(value, folder);
            target.reset();
            return true;
          }};
}

template <class T>
ConfigField integer(T& target, int lowest, int highest) {
  return field(target, fmt::format("a whole number from {} to {}", lowest, highest),
               [=](const toml::node& value) -> std::optional<int> {
                 const std::optional<int64_t> number = value.value_exact<int64_t>();
                 if (!number || *number < lowest || *number > highest) return std::nullopt;
                 return static_cast<int>(*number);
               });
}

ConfigField count(std::optional<int>& target, int highest) { return or_auto(target, integer(target, 1, highest)); }

ConfigField seconds(double& target) {
  return field(target, "a number of seconds from 0.01 to 3600", [](const toml::node& value) {
    const std::optional<double> number = value.is_number() ? value.value<double>() : std::nullopt;
    return number && *number >= 0.01 && *number <= 3600 ? number : std::nullopt;
  });
}

ConfigField size(Size& target) {
  return field(target, R"(a size: "auto", a number of bytes, "512MiB", "1.5 GB" or a share up to "100%")",
               [](const toml::node& value) { return parse_size(as_amount(value)); });
}

ConfigField rate(std::optional<double>& target) {
  return or_auto(target, field(target, R"(a rate above zero, such as "25GB/s")",
                               [](const toml::node& value) { return parse_rate(as_amount(value)); }));
}

template <class T>
ConfigField choice(T& target, const std::vector<std::string_view>& words) {
  return field(target, fmt::format("one of \"{}\"", fmt::join(words, "\", \"")),
               [words](const toml::node& value) -> std::optional<std::string> {
                 for (const std::string_view word : words) {
                   if (is_word(value, word)) return std::string(word);
                 }
                 return std::nullopt;
               });
}

ConfigField sampling_number(std::optional<double>& target, const SamplingKey& key) {
  return or_auto(target, field(target, key.expected(), [&key](const toml::node& value) {
                   const std::optional<double> number = value.is_number() ? value.value<double>() : std::nullopt;
                   return number && key.takes(*number) ? number : std::nullopt;
                 }));
}

// true and false stand for "on" and "off".
ConfigField thinking(std::optional<std::string>& target) {
  ConfigField words = choice(target, {"on", "off", "minimal", "low", "medium", "high", "xhigh", "max"});
  words.store = [&target, store_word = std::move(words.store)](const toml::node& value, const fs::path& folder) {
    if (!value.is_boolean()) return store_word(value, folder);
    target = value.value_or(false) ? "on" : "off";
    return true;
  };
  return or_auto(target, std::move(words));
}

std::optional<std::string> parse_model_name(const toml::node& value) {
  constexpr size_t kLongest = 256;
  std::optional<std::string> text = as_text(value);
  if (!text || text->empty() || text->size() > kLongest || ascii::trim(*text) != *text) return std::nullopt;
  const auto is_control = [](unsigned char c) { return c < ' '; };
  return std::ranges::any_of(*text, is_control) ? std::nullopt : text;
}

// A value that goes into or comes from an HTTP header: printable ASCII, not empty, with no space at either end.
std::optional<std::string> parse_header_text(const toml::node& value) {
  std::optional<std::string> text = as_text(value);
  if (!text || text->empty() || ascii::trim(*text) != *text) return std::nullopt;
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  return std::ranges::all_of(*text, printable) ? text : std::nullopt;
}

std::optional<std::vector<int>> parse_layers(const toml::node& value) {
  constexpr int64_t kMost = 1 << 16;
  std::vector<int> counts;
  for (const toml::node* item : as_list(value)) {
    const int64_t count = item->value_exact<int64_t>().value_or(-1);
    if (count < 0 || count > kMost) return std::nullopt;
    counts.push_back(static_cast<int>(count));
  }
  return std::ranges::any_of(counts, [](int count) { return count > 0; }) ? std::optional(counts) : std::nullopt;
}

// The empty string is no key. In a list it is refused, since it would leave in doubt whether the server is open.
std::optional<std::vector<std::string>> parse_api_keys(const toml::node& value) {
  std::vector<std::string> keys;
  if (as_text(value) == "") return keys;
  for (const toml::node* item : as_list(value)) {
    std::optional<std::string> key = parse_header_text(*item);
    if (!key) return std::nullopt;
    if (std::ranges::count(keys, *key) == 0) keys.push_back(std::move(*key));
  }
  return keys;
}

std::optional<std::vector<int>> parse_devices(const toml::node& value) {
  constexpr int kMostDevices = 64;
  std::vector<int> devices;
  if (is_word(value, "none")) return devices;
  for (const toml::node* item : as_list(value)) {
    const bool emulated = is_word(*item, "emulated");
    const int64_t ordinal = item->value_exact<int64_t>().value_or(-1);
    if (!emulated && (ordinal < 0 || ordinal >= kMostDevices || std::ranges::count(devices, ordinal) > 0)) {
      return std::nullopt;
    }
    if (!devices.empty() && emulated != (devices.front() == Config::Gpu::kEmulated)) return std::nullopt;
    devices.push_back(emulated ? Config::Gpu::kEmulated : static_cast<int>(ordinal));
  }
  return devices;
}

// In the form that browsers send: lower case, with no path.
std::optional<std::vector<std::string>> parse_origins(const toml::node& value) {
  std::vector<std::string> origins;
  for (const toml::node* item : as_list(value)) {
    std::string origin = ascii::lower(as_text(*item).value_or(""));
    if (origin.ends_with('/')) origin.pop_back();
    const size_t scheme_end = origin.find("://");
    const bool well_formed = scheme_end != 0 && scheme_end != std::string::npos && origin.size() > scheme_end + 3 &&
                             origin.find_first_of("/*, ", scheme_end + 3) == std::string::npos;
    if (!well_formed && origin != "*") return std::nullopt;
    origins.push_back(std::move(origin));
  }
  return origins;
}

ConfigField path(fs::path& target) {
  return {kExpectsPath, [&target](const toml::node& value, const fs::path& folder) {
            const std::optional<std::string> text = as_text(value);
            if (!text) return false;
            if (text->empty() || is_model_reference(*text)) {
              target = *text;
            } else if (*text == "~" || text->starts_with("~/")) {
              target = home_folder().native() + text->substr(1);
            } else {
              target = folder / *text;
            }
            return true;
          }};
}

}  // namespace

std::vector<ConfigKey> config_keys(Config& config) {
  constexpr int kLongestContext = 1 << 30;
  auto& [model, gpu, cpu, experts, kv, speculation, server, sampling, models] = config;
  std::vector<ConfigKey> keys = {
      {"model.path", "",
       "A GGUF file or any of its shards, a folder with one model, hf:ORG/REPO[:QUANT] or ollama:NAME.",
       path(model.path)},
      {"model.context", "auto", "Tokens per sequence; auto is the trained length, or the most that fits.",
       count(model.context, kLongestContext)},
      {"model.chat_template", "", "A Jinja file that replaces the model's own template.", path(model.chat_template)},
      {"model.name", "auto", "What the APIs call the model; auto is its file's name.",
       or_auto(model.name, field(model.name, "a name of 1 to 256 bytes on one line", parse_model_name))},

      {"gpu.devices", "auto", R"("auto", "none" for the CPU alone, CUDA devices such as [0], or ["emulated"].)",
       or_auto(gpu.devices,
               field(gpu.devices, R"("none", a list of different GPU numbers such as [0, 1], or ["emulated"])",
                     parse_devices))},
      {"gpu.memory", "auto", "The most to use on each GPU; for an emulated device, its size (auto: 1 GiB).",
       size(gpu.memory)},
      {"gpu.layers", "auto", "How many layers each GPU runs, such as [40, 21]. One with 0 only caches experts.",
       or_auto(gpu.layers,
               field(gpu.layers, "a list of layer counts, one for each GPU, such as [40, 21]", parse_layers))},
      {"gpu.dense", "auto", "The most VRAM for dense weights on each GPU. The rest stay in RAM.", size(gpu.dense)},
      {"gpu.link", "auto", R"(The host-to-GPU rate, such as "25GB/s". An emulated device is slowed to it.)",
       rate(gpu.link)},
      {"gpu.graphs", "auto",
       R"(CUDA graphs for decoding: "auto", "no-overlap" to run their kernels in turn, or "off".)",
       choice(gpu.graphs, {"auto", "no-overlap", "off"})},
      {"gpu.kernels", "auto", R"(CUDA kernels: "auto", or "plain" for no fused launches and no int8 tensor cores.)",
       choice(gpu.kernels, {"auto", "plain"})},

      {"cpu.threads", "auto", "Threads that compute.", count(cpu.threads, 4096)},
      {"cpu.isa", "auto", R"(The kernels' instruction set: "auto", "portable", "avx2", "avx512", "amx" or "neon".)",
       choice(cpu.isa, {"auto", "portable", "avx2", "avx512", "amx", "neon"})},

      {"experts.vram", "auto", "The cache of hot experts on each GPU.", size(experts.vram)},
      {"experts.host", "auto", "RAM for experts; the rest is read from the model file on demand.", size(experts.host)},
      {"experts.mode", "auto", R"(How experts are held in RAM: "auto", "pinned" or "mmap".)",
       choice(experts.mode, {"auto", "pinned", "mmap"})},

      {"kv.type", "f16", R"(How the KV cache is stored: "f16", or "q8_0" in about half of the room.)",
       choice(kv.type, {"f16", "q8_0"})},
      {"kv.vram", "auto", "KV cache on the GPU.", size(kv.vram)},
      {"kv.host", "auto", "KV cache in RAM.", size(kv.host)},
      {"kv.disk", "auto", "KV cache on disk, with its index; auto is a tenth of the free space, at most 64 GiB.",
       size(kv.disk)},
      {"kv.dir", (cache_folder("~") / "kv").native(), "The disk tier's folder; the default follows XDG_CACHE_HOME.",
       path(kv.dir)},
      {"kv.io", "auto", R"(How the disk tier reads and writes: "auto", "io_uring" or "threads".)",
       choice(kv.io, {"auto", "io_uring", "threads"})},

      {"speculation.drafter", "auto",
       R"(What guesses tokens ahead: "auto", "off", "lookup", "mtp" or "model". Replies are the same with any.)",
       choice(speculation.drafter, {"auto", "off", "lookup", "mtp", "model"})},
      {"speculation.model", "", "An MTP sidecar, or a small model with the same vocabulary.", path(speculation.model)},
      {"speculation.tokens", "auto", "Drafts in a round; auto chooses each round from what they cost and earn.",
       or_auto(speculation.tokens, integer(speculation.tokens, 0, kMostDrafts))},
      {"server.host", server.host, R"(The address to listen on; "0.0.0.0" lets other machines connect.)",
       field(server.host, "a host name or an address", parse_header_text)},
      {.name = "server.port",
       .fallback = std::to_string(server.port),
       .help = "0 takes any free port, and logs it.",
       .field = integer(server.port, 0, 65535),
       .fallback_is_toml = true},
      {"server.parallel", "auto", "Sequences decoded together; further requests queue.", count(server.parallel, 256)},
      {.name = "server.api_key",
       .help = "A key, or a list of keys that share no cached prompts. When set, every route but /health requires one.",
       .field = field(server.api_keys, "a string of printable ASCII with no space at either end, or a list of them",
                      parse_api_keys),
       .secret = true},
      {.name = "server.allowed_origins",
       .fallback = "[]",
       .help = R"(Web pages that may call the server, such as ["http://localhost:3000"]. Others get 403.)",
       .field = field(server.allowed_origins, R"(a list of origins such as ["http://localhost:3000"], or ["*"])",
                      parse_origins),
       .fallback_is_toml = true},
      {.name = "server.client_timeout",
       .fallback = fmt::format("{}", server.client_timeout),
       .help = "Seconds for a request's headers to arrive. The other limits on slow clients are multiples of it.",
       .field = seconds(server.client_timeout),
       .fallback_is_toml = true},
      {.name = "server.heartbeat",
       .fallback = fmt::format("{}", server.heartbeat),
       .help = "Seconds of silence after which a stream shows that its request is still alive.",
       .field = seconds(server.heartbeat),
       .fallback_is_toml = true},
  };
  for (const SamplingKey& key : kSamplingKeys) {
    keys.push_back({key.name, "auto", key.help, sampling_number(sampling.*key.member, key)});
  }
  keys.push_back({"sampling.max_tokens", "auto", "The longest reply to a request that sets no limit.",
                  count(sampling.max_tokens, kLongestContext)});
  keys.push_back({"sampling.thinking", "auto",
                  R"("on", "off" or an effort such as "low"; auto is the template's default.)",
                  thinking(sampling.thinking)});
  return keys;
}

}  // namespace moraine
