#include "app/api/model_choice.h"

#include <fmt/ranges.h>

#include "engine/model_text.h"

namespace moraine::api {
namespace {

using serving::ServedModel;

Vocabulary vocabulary_of(const Engine& engine) {
  const Tokenizer& tokenizer = engine.tokenizer();
  Vocabulary vocabulary{engine.info().vocabulary,
                        [&tokenizer](std::string_view text) { return tokenizer.encode(text); }};
  if (const std::optional<InfillTokens>& tokens = engine.text().infill_tokens()) {
    vocabulary.encode_infill = [&tokenizer, markers = *tokens](const chat::InfillText& text) {
      return chat::encode_infill(text, markers, tokenizer);
    };
  }
  return vocabulary;
}

std::string names_of(std::span<ServedModel* const> models) {
  constexpr size_t kMostShown = 20;
  std::vector<std::string> names;
  for (const ServedModel* model : models.first(std::min(models.size(), kMostShown)))
    names.push_back(quote(model->name()));
  if (models.size() > kMostShown) names.emplace_back("more");
  return names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", "));
}

http::HttpError not_served(std::string_view name, const serving::Lineup& lineup, std::string_view others) {
  if (name.empty()) return {404, fmt::format("the request names no model. {}", others)};
  const char* fix = lineup.is_configured() ? "add it to the settings, as a section [models.NAME] with its path"
                                           : "on the server's machine, run `moraine pull hf:ORG/REPO[:QUANT]`";
  return {404, fmt::format("the model {} is not served here: {}. {}", quote(name), fix, others)};
}

http::HttpError unusable(const ServedModel& model, const std::exception& error) {
  return {500, fmt::format("the model {} cannot be loaded: {}", quote(model.name()), error.what())};
}

}  // namespace

ServedModel& ModelChoice::find(std::string_view name) const {
  ServedModel* named = lineup_.find(name);
  if (purpose_ == Purpose::kEmbed || purpose_ == Purpose::kRerank) return find_encoder(name, named);
  for (ServedModel* model : {named, lineup_.main(), lineup_.first()}) {
    if (model != nullptr) return *model;
  }
  throw not_served(name, lineup_, "This server has " + names_of(lineup_.all()));
}

ServedModel& ModelChoice::find_encoder(std::string_view name, ServedModel* named) const {
  if (named != nullptr) return *named;
  const bool embeds = purpose_ == Purpose::kEmbed;
  const auto is_suited = [&](const ServedModel* model) {
    return embeds ? model->info().facts.declares_pooling : model->info().kind == ModelKind::kRerank;
  };
  std::vector<ServedModel*> suited = lineup_.all();
  std::erase_if(suited, std::not_fn(is_suited));
  ServedModel* first = lineup_.first();
  if (first != nullptr && (is_suited(first) || (embeds && name.empty() && suited.empty()))) return *first;
  if (name.empty() && suited.size() == 1) return *suited.front();

  if (!suited.empty() || !embeds) {
    throw not_served(name, lineup_,
                     fmt::format("For {}, this server has {}", embeds ? "embeddings" : "reranking", names_of(suited)));
  }
  throw not_served(
      name, lineup_,
      fmt::format("This server has {}, which was not trained to embed; to use it all the same, ask for it by "
                  "that name",
                  names_of(lineup_.all())));
}

void ModelChoice::choose(std::string_view name) {
  asked_ = name;
  served_ = &find(name);
  try {
    open_ = served_->open();
  } catch (const Error& error) {
    throw unusable(*served_, error);
  }
  const EngineInfo info = engine().info();
  if (purpose_ == Purpose::kGenerate) require_writer();
  if (purpose_ == Purpose::kEmbed && info.kind == ModelKind::kRerank) {
    bad_input("the model {} is a reranker, and has no embeddings: send it to /v1/rerank", quote(info.model_name));
  }
  if (purpose_ == Purpose::kRerank && info.kind != ModelKind::kRerank) {
    bad_input("the model {} is no reranker: it has no classifier to score a pair of texts with",
              quote(info.model_name));
  }
  settings_ = {vocabulary_of(engine()), info.sampling, scope_key_};
}

void ModelChoice::require_writer() const {
  const EngineInfo info = engine().info();
  if (info.kind == ModelKind::kChat) return;
  bad_input("the model {} is an encoder, which cannot generate text: send it to {}", quote(info.model_name),
            info.kind == ModelKind::kRerank ? "/v1/rerank" : "/v1/embeddings");
}

void ModelChoice::keep_alive(std::optional<serving::KeepAlive> time) {
  if (time && lineup_.find(asked_) == served_) keep_alive_ = time;
}

void ModelChoice::stop() {
  if (lineup_.find(asked_) != served_) throw not_served(asked_, lineup_, "This server has " + names_of(lineup_.all()));
  stops_ = true;
  residency_.stop(*served_);
}

bool ModelChoice::await(http::Exchange& exchange, Clock::time_point deadline) {
  if (stops_) {
    for (const Wakeup never; residency_.is_stopping(*served_);) {
      if (Clock::now() >= deadline) return false;
      exchange.wait(never, Clock::now() + std::chrono::milliseconds(5));
    }
    return true;
  }
  if (!lease_) lease_ = residency_.lease(*served_, open_, keep_alive_);
  const auto is_ready = [&] {
    try {
      return lease_->is_ready();
    } catch (const std::exception& error) {
      throw unusable(*served_, error);
    }
  };
  if (is_ready()) return true;
  const Clock::time_point start = Clock::now();
  exchange.wait(lease_->wakeup(), deadline);
  waited_ += Clock::now() - start;
  return is_ready();
}

}  // namespace moraine::api
