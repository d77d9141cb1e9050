#include "app/serving/lineup.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/log.h"
#include "engine/encode/encoder_model.h"
#include "engine/runtime.h"
#include "io/config/sampling_keys.h"

namespace moraine::serving {
namespace {

std::string plain_name(std::string_view name) {
  std::string plain = ascii::lower(name);
  if (constexpr std::string_view kDefaultTag = ":latest"; plain.ends_with(kDefaultTag)) {
    plain.resize(plain.size() - kDefaultTag.size());
  }
  return plain;
}

// Ollama's and Moraine's ways to say that a name is a repository's.
std::string without_hub(std::string name) {
  for (const std::string_view hub : {"hf:", "hf.co/", "huggingface.co/"}) {
    if (name.starts_with(hub)) name.erase(0, hub.size());
  }
  return name;
}

bool is_decoder(const std::filesystem::path& path) {
  try {
    return !is_encoder(path);
  } catch (const Error&) {
    return false;  // Opening it will say why.
  }
}

bool writes(const ServedModel* model) {
  const EngineInfo info = model->info();
  return model->has_opened() && info.kind == ModelKind::kChat && !info.facts.declares_pooling;
}

void open_or_warn(ServedModel& model) {
  try {
    model.open();
  } catch (const Error& error) {
    log::warning("the model {} cannot be served: {}", quote(model.name()), error.what());
  }
}

int one_context(const ServedModel& model) {
  return std::max(Company::kModestKvTokens, model.config().model.context.value_or(model.info().facts.trained_context));
}

}  // namespace

Lineup::Lineup(Config config, std::shared_ptr<Runtime> runtime, Discover discover)
    : config_(std::move(config)), runtime_(std::move(runtime)) {
  const bool is_for_one =
      config_.model.name || !config_.model.chat_template.empty() || !config_.speculation.model.empty();
  if (config_.model.path.empty() && is_for_one) {
    bad_input("model.name, model.chat_template and speculation.model are for one model: give MODEL, or set model.path");
  }
  if (!config_.model.path.empty() || !config_.models.empty()) {
    add_configured();
    return;
  }
  discover_ = std::move(discover);
  const auto count_writers = [](const std::vector<Config::Model>& models) {
    return static_cast<int>(std::ranges::count_if(models, is_decoder, &Config::Model::path));
  };
  if (config_.kv.disk.kind != Size::Kind::kAuto) share_disk(count_writers(discover_()));
  add_stored();
}

// Which two will be loaded together is not known, so each gets half.
void Lineup::share_disk(int writers) {
  Size& disk = config_.kv.disk;
  if (writers < 2 || (disk.bytes == 0 && disk.share == 0)) return;
  disk.bytes /= 2;
  disk.share /= 2;
  runtime_->kv_folder()->parts = 2;
  log::info("several models share kv.disk, and one of them may fill half of it");
}

// A size of 0 turns a tier off for every model.
Config Lineup::settings_for(Config::Model model, const SamplingSettings& sampling, bool is_main) const {
  Config config = config_;
  config.models.clear();
  if (config_.model.path.empty() && !model.context && is_decoder(model.path)) model.context = config_.model.context;
  config.model = std::move(model);
  const auto overlay = [&](auto member) {
    if (sampling.*member) config.sampling.*member = sampling.*member;
  };
  for (const SamplingKey& key : kSamplingKeys) overlay(key.member);
  overlay(&SamplingSettings::max_tokens);
  overlay(&SamplingSettings::thinking);
  if (is_main) return config;

  for (Size* size : {&config.kv.vram, &config.kv.host, &config.experts.vram, &config.experts.host, &config.gpu.dense}) {
    if (size->bytes > 0 || size->share > 0) *size = {};
  }
  config.gpu.layers.reset();
  config.speculation.model.clear();
  if (config.speculation.may_use_model()) config.speculation.drafter = "auto";
  return config;
}

void Lineup::add_configured() {
  const bool has_own = !config_.model.path.empty();
  std::vector<Config::Further> given = config_.models;
  for (Config::Further& further : given) further.model.name = further.model.name.value_or(further.key);
  if (has_own) given.insert(given.begin(), {.model = config_.model});
  std::vector<bool> decodes;
  decodes.reserve(given.size());
  for (const Config::Further& each : given) decodes.push_back(given.size() > 1 && is_decoder(each.model.path));
  share_disk(static_cast<int>(std::ranges::count(decodes, true)));
  const auto first_decoder = static_cast<size_t>(std::find(decodes.begin(), decodes.end(), true) - decodes.begin());
  const size_t main = first_decoder < given.size() ? first_decoder : 0;

  for (size_t i = 0; i < given.size(); ++i) {
    ServedModel& model = models_.emplace_back(settings_for(given[i].model, given[i].sampling, i == main), runtime_);
    if (has_own && i == 0) {
      model.hold_open(true);
    } else {
      open_or_warn(model);
    }
    const auto is_same = [&](const ServedModel* other) {
      return plain_name(other->name()) == plain_name(model.name());
    };
    if (std::ranges::any_of(served_, is_same)) {
      bad_input("two models are named {}: letter case and \":latest\" do not count", quote(model.name()));
    }
    if (i != main) model.most_kv_tokens = one_context(model);
    served_.insert(i == main ? served_.begin() : served_.end(), &model);
  }
  main_ = served_.front();
}

// Looking reads every model's header, and a client may send an unknown name with each request, so it is rationed.
void Lineup::add_stored() {
  if (!discover_ || Clock::now() < next_look_) return;
  const Clock::time_point start = Clock::now();
  std::vector<Config::Model> found = discover_();
  const Clock::duration pause = std::max<Clock::duration>(std::chrono::milliseconds(200), 10 * (Clock::now() - start));
  served_.clear();
  for (Config::Model& stored : found) {
    const auto is_same = [&](const ServedModel& model) {
      return model.config().model.name == stored.name && model.config().model.path == stored.path;
    };
    auto model = std::ranges::find_if(models_, is_same);
    if (model == models_.end()) {
      open_or_warn(models_.emplace_back(settings_for(std::move(stored), {}, /*is_main=*/true), runtime_));
      model = std::prev(models_.end());
      model->most_kv_tokens = one_context(*model);
    }
    served_.push_back(&*model);
  }
  main_ = std::ranges::count_if(served_, writes) == 1 ? *std::ranges::find_if(served_, writes) : nullptr;
  if (std::erase(served_, main_) > 0) served_.insert(served_.begin(), main_);
  next_look_ = Clock::now() + pause;
}

// Which stored model will be asked for is not known, so there room is kept for the largest encoder of each kind.
std::vector<ServedModel*> Lineup::plan_together(const Machine& machine) {
  std::vector<ServedModel*> small = all();
  ServedModel* const main_model = is_configured() ? main() : nullptr;
  std::erase_if(small, [&](const ServedModel* model) { return model == main_model || !model->has_opened(); });
  std::ranges::sort(small, {},
                    [](const ServedModel* model) { return std::pair(model->info().facts.file_bytes, model->name()); });
  if (!is_configured()) {
    const std::vector<ServedModel*> sorted = std::exchange(small, {});
    for (const ModelKind kind : {ModelKind::kEmbedding, ModelKind::kRerank}) {
      const auto is_of_kind = [&](const ServedModel* model) { return model->info().kind == kind; };
      const auto largest = std::find_if(sorted.rbegin(), sorted.rend(), is_of_kind);
      if (largest != sorted.rend()) small.push_back(*largest);
    }
  }
  if (small.empty()) return {};

  std::vector<std::shared_ptr<OpenModel>> open;
  const auto fitter = [&](ServedModel& model, std::optional<int> kv_tokens) {
    return fitter_for(open.emplace_back(model.open())->engine, machine, kv_tokens);
  };
  const auto modest = [](const ServedModel& model) {
    return std::max(Company::kModestKvTokens, model.config().model.context.value_or(0));
  };
  std::vector<Fitter> fitters;
  fitters.reserve(small.size());
  for (ServedModel* model : small) fitters.push_back(fitter(*model, modest(*model)));
  const bool has_main = main_model != nullptr && main_model->has_opened();
  const auto chosen = choose_companions(has_main ? fitter(*main_model, {}) : Fitter(), fitters);
  for (size_t i = 0; i < small.size(); ++i) {
    const std::optional<Companion>& companion = chosen[i];
    if (!companion) continue;
    small[i]->room = companion->footprint;
    small[i]->avoided = companion->avoided;
    small[i]->most_kv_tokens = modest(*small[i]);
    companions_.push_back(small[i]);
  }
  return companions_;
}

void Lineup::refresh() {
  const std::lock_guard lock(mutex_);
  add_stored();
}

std::vector<ServedModel*> Lineup::all() {
  const std::lock_guard lock(mutex_);
  std::vector<ServedModel*> models = served_;
  if (!is_configured()) std::erase_if(models, [](const ServedModel* model) { return !model->has_opened(); });
  return models;
}

// A stored model may also be named without its quant or its organisation, if no other has that name.
ServedModel* Lineup::find(std::string_view name) {
  const std::string wanted = is_configured() ? plain_name(name) : without_hub(plain_name(name));
  const std::lock_guard lock(mutex_);
  const auto look = [&]() -> ServedModel* {
    std::vector<ServedModel*> namesakes;
    for (ServedModel* model : served_) {
      const std::string own = plain_name(model->name());
      if (own == wanted) return model;
      const auto begins = [&](size_t at) { return (own.substr(at) + ":").starts_with(wanted + ":"); };
      if (!is_configured() && (begins(0) || begins(own.find('/') + 1))) namesakes.push_back(model);
    }
    return namesakes.size() == 1 ? namesakes.front() : nullptr;
  };
  if (ServedModel* model = look(); model != nullptr || (name.empty() && !served_.empty())) return model;
  add_stored();
  return look();
}

ServedModel* Lineup::main() {
  const std::lock_guard lock(mutex_);
  return main_;
}

ServedModel* Lineup::first() {
  const std::lock_guard lock(mutex_);
  if (!config_.model.path.empty()) return &models_.front();
  return served_.size() == 1 ? served_.front() : nullptr;
}

}  // namespace moraine::serving
