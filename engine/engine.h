#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/error.h"
#include "engine/emulator_factory.h"
#include "engine/engine_status.h"
#include "engine/generation.h"
#include "engine/plan/company.h"
#include "io/config/config.h"

namespace moraine {

class ChatTemplate;
class Drafter;
struct Machine;
class ModelText;
struct Profile;
class Runtime;
class Tokenizer;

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

// The library's entry point: one model, a decoder or an encoder. It takes token ids and gives events
// (generation.h), and knows nothing of HTTP or of conversations.
//
// Opening and loading go from cheap to costly, so that most mistakes are refused before any weight is read:
//
//   ModelFile, ModelText   the GGUF headers, the family's layers, the tokenizer and the chat template
//   Devices                this machine's cores, memories and GPUs
//   Plan                   what goes in VRAM, in RAM and on disk
//   LoadedModel            the weights, the KV tiers and the StepLoop, warmed up
//
// Several engines can share a Runtime. One that is only *open* has done the first of those steps, and can describe its
// model and tokenise. The methods from status() on need it to be loaded, and to stay so while they run.
//
// Any thread may call the methods, though only one at a time loads or unloads on a runtime. Sinks and listeners run on
// the step thread (see StepLoop), and must not call the methods that wait for that thread: settled_status(),
// check_each_step(), wrap_drafter(), measure_limits() and profile().
class Engine {
 public:
  // Plans and loads config.model.path, which must be a decoder, logs the plan and warms up. Throws Error.
  explicit Engine(const Config& config, EmulatorFactory emulator = {});
  // Only opens it.
  Engine(const Config& config, std::shared_ptr<Runtime> runtime, EmulatorFactory emulator = {});
  // Requests that are still running finish as cancelled.
  ~Engine();

  // The plan that the model would have there. Throws as make_plan() does.
  Fit fit(const Machine& machine) const;
  // Loads in what the runtime's other models leave, less what `company` has taken besides. Returns the footprint.
  Footprint load(const Company& company = {});
  // Requests that are still running finish as cancelled, and the KV tier on disk is written to the end.
  void unload();

  EngineInfo info() const;
  const ModelText& text() const;
  const Tokenizer& tokenizer() const;
  // Throws Fault::kBadInput, with the reason, if the model has no template that can be used.
  const ChatTemplate& chat_template() const;

  EngineStatus status() const;
  // Waits for the step in progress, whose tokens may have been sent before its times are counted.
  EngineStatus settled_status();

  // `listener` is called on the step thread, once a GPU is lost and the requests have been failed.
  void on_device_lost(std::function<void()> listener);

  // Queues a request. `sink` then gets its events, of which the last, and no other, has `finish`. Throws
  // ContextOverflow, QueueFull, or Fault::kBadInput for an empty prompt or a token id out of range.
  CancelFlag submit(GenerationRequest request, GenerationSink sink);

  // The rest are for decoders, and throw Fault::kBadInput for an encoder.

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
