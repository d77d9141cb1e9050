#include "engine/engine.h"

#include <malloc.h>

#include "core/check.h"
#include "core/log.h"
#include "engine/advice/profile.h"
#include "engine/decoder_hosting.h"
#include "engine/encode/encoder_hosting.h"

namespace moraine {
namespace {

void check_token(TokenId token, int vocabulary, std::string_view field) {
  if (token < 0 || token >= vocabulary)
    bad_input("{} holds the token id {}, expected 0 to {}", field, token, vocabulary - 1);
}

std::unique_ptr<Hosting> open_hosting(const Config& config) {
  if (is_encoder(config.model.path)) return std::make_unique<EncoderHosting>(config);
  return std::make_unique<DecoderHosting>(config);
}

}  // namespace

struct Engine::Parts {
  DecoderHosting& decoder() const {
    auto* found = dynamic_cast<DecoderHosting*>(hosting.get());
    if (found == nullptr)
      bad_input("{} is an encoder, which embeds or ranks texts for `moraine serve`, and writes none",
                quote(opened.model_name));
    return *found;
  }

  const Config config;
  const EmulatorFactory emulator;
  std::shared_ptr<Runtime> runtime;  // null until a load, if it is the engine's own
  std::unique_ptr<Devices> devices;  // while it is loaded
  const std::unique_ptr<Hosting> hosting = open_hosting(config);
  const EngineInfo opened = hosting->describe();
  Footprint footprint;

  mutable std::mutex mutex;  // guards `info`
  EngineInfo info = opened;
};

Engine::Engine(const Config& config, EmulatorFactory emulator) : Engine(config, nullptr, std::move(emulator)) {
  parts_->decoder();
  load();
}

Engine::Engine(const Config& config, std::shared_ptr<Runtime> runtime, EmulatorFactory emulator)
    : parts_(new Parts{config, std::move(emulator), std::move(runtime)}) {}

Engine::~Engine() { unload(); }

Fit Engine::fit(const Machine& machine) const { return parts_->hosting->fit(machine); }

Footprint Engine::load(const Company& company) {
  Parts& parts = *parts_;
  MORAINE_CHECK(!parts.devices, "a model is loaded twice");
  if (!parts.runtime) parts.runtime = std::make_shared<Runtime>(parts.config);
  auto devices = std::make_unique<Devices>(parts.config, parts.hosting->scope(), parts.emulator, parts.runtime);
  devices->join({company.taken + parts.runtime->held(), company.most_kv_tokens});

  EngineInfo loaded = parts.opened;
  loaded.device_name = devices->processor();
  loaded.isa = devices->kernels().isa;
  loaded.threads = devices->team().size();
  parts.footprint = parts.hosting->load(*devices, loaded);
  parts.devices = std::move(devices);
  parts.runtime->take(parts.footprint);
  loaded.ram_bytes = parts.footprint.host;
  log::info("loaded {} on {} ({}): {} {} threads, a context of {} tokens, {} sequences at once",
            quote(loaded.model_name), name(loaded.device), loaded.device_name, loaded.threads, loaded.isa,
            loaded.context, loaded.parallel);

  const std::lock_guard lock(parts.mutex);
  parts.info = std::move(loaded);
  return parts.footprint;
}

void Engine::unload() {
  Parts& parts = *parts_;
  if (!parts.devices) return;
  parts.hosting->unload();
  parts.devices.reset();
  malloc_trim(0);
  parts.runtime->give_back(parts.footprint);
}

EngineInfo Engine::info() const {
  const std::lock_guard lock(parts_->mutex);
  return parts_->info;
}

const ModelText& Engine::text() const { return parts_->hosting->text(); }

const Tokenizer& Engine::tokenizer() const { return text().tokenizer(); }

const ChatTemplate& Engine::chat_template() const { return text().chat_template(); }

EngineStatus Engine::status() const { return parts_->hosting->status(); }

EngineStatus Engine::settled_status() {
  parts_->runtime->steps().run_between_steps([] {});
  return status();
}

void Engine::on_device_lost(std::function<void()> listener) { parts_->hosting->on_device_lost(std::move(listener)); }

CancelFlag Engine::submit(GenerationRequest request, GenerationSink sink) {
  const int vocabulary = parts_->opened.vocabulary;
  if (request.prompt.empty()) bad_input("the prompt is empty");
  for (const TokenId token : request.prompt) check_token(token, vocabulary, "prompt");
  for (const auto& [token, bias] : request.sampling.logit_bias) check_token(token, vocabulary, "logit_bias");
  for (const TokenId token : request.sampling.banned_tokens) check_token(token, vocabulary, "banned_tokens");
  for (const TokenId token : request.sampling.allowed_tokens) check_token(token, vocabulary, "allowed_tokens");
  for (const TokenId token : request.stop_tokens) check_token(token, vocabulary, "stop_tokens");
  return parts_->hosting->submit(std::move(request), std::move(sink));
}

void Engine::check_each_step(std::function<void(const Error&)> on_broken) {
  parts_->decoder().check_each_step(std::move(on_broken));
}

void Engine::wrap_drafter(const std::function<Drafter&(Drafter&)>& wrap) { parts_->decoder().wrap_drafter(wrap); }

MachineLimits Engine::measure_limits(const std::vector<int>& prompt_lengths, int depth) {
  return parts_->decoder().measure_limits(prompt_lengths, depth);
}

Profile Engine::profile(const std::function<void()>& work) { return parts_->decoder().profile(work); }

}  // namespace moraine
