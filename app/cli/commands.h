#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "app/cli/model_options.h"
#include "engine/generation.h"
#include "io/config/config.h"

// The commands, each in the file of its name. A failure is an Error.
namespace moraine::cli {

struct ServeOptions : ModelOptions {
  std::optional<std::string> host;
  std::optional<int> port;
};
void serve_command(const ServeOptions& options);

inline constexpr std::array<std::string_view, 6> kThinkWords{"on", "off", "low", "medium", "high", "max"};

struct RunOptions : ModelOptions {
  std::optional<std::string> url;  // of a server, and then `model` is a name that it serves
  bool asks_for_progress = false;  // only of Moraine, as another server might refuse the field
  std::string history_file;
  std::optional<std::string> prompt;
  std::string system;
  std::string think;  // "on", "off", an effort, or empty for the template's default
  bool raw = false;
  GenerationRequest generation{.sampling = {.temperature = 0.7F, .top_k = 40, .top_p = 0.95F}};
  SamplingSettings sampling;  // from the flags; wins over the settings and the model file, which win over `generation`
};
void run_command(RunOptions options);

struct BenchOptions : ModelOptions {
  static constexpr int kDefaultPrompt = 512;
  static constexpr int kDefaultGenerate = 128;
  std::vector<int> prompts;
  std::optional<int> generate;
  int depth = 0;
  int sequences = 1;
  int repeat = 3;
  bool json = false;
};
void bench_command(const BenchOptions& options);

struct ProfileOptions : ModelOptions {
  std::string url;
  std::string output = "moraine-profile";
  std::optional<double> seconds;
  std::optional<int> prompt;
  std::optional<int> generate;
};
void profile_command(const ProfileOptions& options);

struct PerplexityOptions : ModelOptions {
  std::string text_file;
  std::optional<std::string> against;
  bool json = false;
};
void perplexity_command(const PerplexityOptions& options);

struct PlanOptions : ModelOptions {
  std::string machine_file;
  bool json = false;
};
void plan_command(const PlanOptions& options);

struct PullOptions : ModelOptions {
  bool verify = false;
};
void pull_command(const PullOptions& options);

struct ListOptions {
  bool json = false;
};
void list_command(const ListOptions& options);

struct RemoveOptions : ConfigOptions {
  std::vector<std::string> models;
};
void remove_command(const RemoveOptions& options);

struct PsOptions : ConfigOptions {
  std::string url;
  bool json = false;
};
void ps_command(const PsOptions& options);

struct StopOptions : ConfigOptions {
  std::string url;
  std::string name;
};
void stop_command(const StopOptions& options);

struct DoctorOptions : ConfigOptions {
  bool json = false;
};
void doctor_command(const DoctorOptions& options);

struct ImportCommandOptions {
  std::string folder, output;
  std::string type;  // empty for the model's default
  bool force = false;
};
void import_command(const ImportCommandOptions& options);

void config_command();

struct KvOptions : ConfigOptions {
  bool json = false;
};
void kv_list_command(const KvOptions& options);
void kv_verify_command(const KvOptions& options);
void kv_clear_command(const KvOptions& options);

struct KvReplayOptions {
  std::string trace;
  std::optional<int64_t> capacity_tokens;
  bool json = false;
};
void kv_replay_command(const KvReplayOptions& options);

void tokenize_command(const ModelOptions& options);

struct TemplateOptions {
  std::string file;
  std::optional<std::string> now;
};
void template_command(const TemplateOptions& options);

}  // namespace moraine::cli
