#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/backend.h"
#include "core/error.h"
#include "engine/emulator_factory.h"
#include "engine/generation.h"
#include "engine/model_facts.h"
#include "engine/profile/balance.h"
#include "engine/profile/meters.h"
#include "engine/schedule/prompt_progress.h"
#include "io/config/config.h"

namespace moraine {

class ChatTemplate;
class Drafter;
class ModelText;
struct Profile;
class Tokenizer;

// What stays the same while an engine runs.
struct EngineInfo {
  std::string model_name;
  std::string architecture;
  DeviceKind device = DeviceKind::kCpu;
  std::string device_name;
  std::string isa;
  std::string expert_mode;  // "pinned", "unpinned", "mmap" or "cached"
  std::string disk_io;      // "io_uring", "threads", or "none" without a disk tier
  DrafterKind drafter = DrafterKind::kOff;
  int threads = 0;
  int context = 0;
  int vocabulary = 0;
  int parallel = 0;
  int queue_limit = 0;         // requests that may wait beyond `parallel`
  uint64_t vram_bytes = 0;     // taken on all GPUs
  uint64_t request_bytes = 0;  // the memory that the plan has for a server's requests
  int connections = 0;         // that the plan has memory for
  ModelFacts facts;
  SamplingSettings sampling;  // defaults: the TOML file's, and else the model file's
};

struct EngineStatus {
  struct Tier {
    uint64_t capacity = 0;  // bytes
    uint64_t used = 0;
    uint64_t hit_tokens = 0;  // prompt tokens that the prefix cache found in this tier, since start
  };
  Tier kv_vram;
  Tier kv_host;
  Tier kv_disk;
  uint64_t borrowed_vram = 0;  // what the KV cache has taken from the expert cache just now
  // The counts and the balances are totals since the engine started.
  ExpertCounts experts;
  RequestMeters requests;
  Balance prefill;
  Balance decode;
  Balance all;                          // prefill and decode together, with the bytes that moved while idle
  std::vector<PromptProgress> prompts;  // the long ones that are in prefill, oldest first
  int running = 0;
  int queued = 0;
  std::string fault;         // set once no step can succeed
  bool device_lost = false;  // the fault is a GPU's, and lasts until the process ends
};

// What this machine allows, as measured just now. Rates are bytes a second.
struct MachineLimits {
  double host_bandwidth = 0;
  std::optional<double> link_bandwidth;  // of PCIe; none without a GPU
  // The roofline of decode, in tokens a second: how fast one token's weights and KV can be read from host RAM, where a
  // GPU's KV must also cross PCIe. None if a decode step reads nothing from the host.
  std::optional<double> decode_tps;
  // The roofline of prefill, for each prompt length asked about. The host's weights that the prompt touches are read at
  // PCIe's rate if is_link_bound(), and otherwise at RAM's.
  std::vector<std::optional<double>> prefill_tps;
};

// The library's entry point: one loaded model, and the step thread that serves it. It takes token ids and gives events
// (generation.h), and knows nothing of HTTP or of conversations.
//
// Construction goes from cheap to costly, so that most mistakes are refused before any weight is read:
//
//   ModelFile, ModelText   the GGUF headers, the family's layers, the tokenizer and the chat template
//   Devices                this machine's cores, memories and GPUs
//   Plan                   what goes in VRAM, in RAM and on disk
//   LoadedModel            the weights, the KV tiers and the StepLoop, warmed up
//
// Any thread may call the methods. Sinks and listeners run on the step thread (see StepLoop), and must not call the
// methods that wait for that thread: settled_status(), check_each_step(), wrap_drafter(), measure_limits() and
// profile().
class Engine {
 public:
  // Plans and loads config.model.path, logs the plan and warms up. Throws Error.
  explicit Engine(const Config& config, EmulatorFactory emulator = {});
  // Requests that are still running finish as cancelled.
  ~Engine();

  const EngineInfo& info() const;
  EngineStatus status() const;
  // Waits for the step in progress, whose tokens may have been sent before its times are counted.
  EngineStatus settled_status();
  const ModelText& text() const;
  const Tokenizer& tokenizer() const;
  // Throws Fault::kBadInput, with the reason, if the model has no template that can be used.
  const ChatTemplate& chat_template() const;

  // `listener` is called on the step thread, once a GPU is lost and the requests have been failed.
  void on_device_lost(std::function<void()> listener);

  // Queues a request. `sink` then gets its events, of which the last, and no other, has `finish`. Throws
  // ContextOverflow, QueueFull, or Fault::kBadInput for an empty prompt or a token id out of range.
  CancelFlag submit(GenerationRequest request, GenerationSink sink);

  // From now on, checks the invariants of the step loop, the KV store and the experts after every step, which is slow.
  // `on_broken` hears of each failure, on the step thread.
  void check_each_step(std::function<void(const Error&)> on_broken);

  // From now on, drafts come from what `wrap` makes of the present drafter: one that watches it, or replaces it. That
  // outlives the engine. Speculation must be on.
  void wrap_drafter(const std::function<Drafter&(Drafter&)>& wrap);

  // Takes about a second, and is only meaningful while no request runs. The limit on decode is for a sequence that
  // already has `depth` tokens.
  MachineLimits measure_limits(const std::vector<int>& prompt_lengths, int depth);

  // Records in detail while `work` runs, and then holds requests up for a second or two to measure the machine. The
  // result refers to this engine. Throws Fault::kBadInput if another profile is being taken, or if no step ran.
  Profile profile(const std::function<void()>& work);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace moraine
