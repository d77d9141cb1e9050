#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace moraine {

// An amount of memory or disk as the user gave it: left to Moraine, in bytes, or as a share of what is available.
struct Size {
  enum class Kind { kAuto, kBytes, kShare };
  Kind kind = Kind::kAuto;
  uint64_t bytes = 0;
  double share = 0;  // from 0 to 1

  // Empty for "auto".
  std::optional<uint64_t> resolve(uint64_t available) const {
    if (kind == Kind::kAuto) return std::nullopt;
    return kind == Kind::kBytes ? bytes : static_cast<uint64_t>(share * static_cast<double>(available));
  }
  bool operator==(const Size&) const = default;
};

// Sampling values from one source: the command line, the TOML file or the model file. A value that is empty is left to
// the next source. io/config/sampling_keys.h has each number's names and range.
struct SamplingSettings {
  std::optional<double> temperature, top_k, top_p, min_p;
  std::optional<double> repeat_penalty, repeat_last_n, frequency_penalty, presence_penalty;
  std::optional<double> xtc_probability, xtc_threshold;
  std::optional<double> mirostat, mirostat_tau, mirostat_eta;
  std::optional<int> max_tokens;
  std::optional<std::string> thinking;  // "on", "off", or an effort such as "low"
  bool operator==(const SamplingSettings&) const = default;
};

// The TOML file's keys. An empty optional is "auto". Paths are ready to open.
struct Config {
  struct Model {
    std::filesystem::path path;
    std::optional<int> context;
    std::filesystem::path chat_template;
    std::optional<std::string> name;  // what the APIs call it
    bool operator==(const Model&) const = default;
  } model;

  struct Gpu {
    static constexpr int kEmulated = -1;
    std::optional<std::vector<int>> devices;  // CUDA ordinals, or all kEmulated; an empty list is "none"
    Size memory;
    std::optional<std::vector<int>> layers;  // that each of the chosen GPUs runs
    Size dense;
    std::optional<double> link;  // bytes a second
    std::string graphs = "auto";
    std::string kernels = "auto";
    bool is_emulated() const { return devices && !devices->empty() && devices->front() == kEmulated; }
    bool operator==(const Gpu&) const = default;
  } gpu;

  struct Cpu {
    std::optional<int> threads;
    std::string isa = "auto";
    bool operator==(const Cpu&) const = default;
  } cpu;

  struct Experts {
    Size vram;
    Size host;
    std::string mode = "auto";
    bool operator==(const Experts&) const = default;
  } experts;

  struct Kv {
    std::string type = "f16";
    Size vram;
    Size host;
    Size disk;
    std::filesystem::path dir;
    std::string io = "auto";
    bool operator==(const Kv&) const = default;
  } kv;

  struct Speculation {
    std::string drafter = "auto";
    std::filesystem::path model;
    std::optional<int> tokens;  // drafts in a round

    bool is_off() const { return drafter == "off" || tokens == 0; }
    // Whether the user has asked for speculation, so that the planner may not leave it out.
    bool is_explicit() const { return !is_off() && (drafter != "auto" || !model.empty() || tokens); }
    bool may_use_model() const { return !is_off() && drafter != "lookup"; }
    bool operator==(const Speculation&) const = default;
  } speculation;

  struct Server {
    std::string host = "127.0.0.1";
    int port = 8080;
    std::optional<int> parallel;        // from 1 to 256
    std::vector<std::string> api_keys;  // all different, and none is empty
    std::vector<std::string> allowed_origins;
    double client_timeout = 30;  // seconds
    double heartbeat = 5;        // seconds
    bool operator==(const Server&) const = default;
  } server;

  SamplingSettings sampling;

  // A section [models.KEY].
  struct Further {
    std::string key;
    Model model;
    SamplingSettings sampling;
    bool operator==(const Further&) const = default;
  };
  std::vector<Further> models;  // in the order in which they were given

  bool operator==(const Config&) const = default;
};

}  // namespace moraine
