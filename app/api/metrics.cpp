#include "app/api/routes.h"
#include "core/utf8.h"
#include "engine/engine.h"

namespace moraine::api {
namespace {

// Prometheus's text format.
class Exposition {
 public:
  // Begins a family, which the samples that follow belong to.
  void family(std::string_view name, std::string_view type, std::string_view help) {
    name_ = fmt::format("moraine_{}", name);
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help, type);
  }
  // `labels` is like a="b",c="d".
  void sample(double value, std::string_view labels = {}, std::string_view suffix = {}) {
    text_ += labels.empty() ? fmt::format("{}{} {}\n", name_, suffix, value)
                            : fmt::format("{}{}{{{}}} {}\n", name_, suffix, labels, value);
  }
  void histogram(std::string_view name, std::string_view help, const Histogram& histogram) {
    family(name, "histogram", help);
    uint64_t count = 0;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      const std::string bound = i < Histogram::kBounds.size() ? fmt::format("{}", Histogram::kBounds[i]) : "+Inf";
      sample(static_cast<double>(count += histogram.counts[i]), label("le", bound), "_bucket");
    }
    sample(histogram.sum, {}, "_sum");
    sample(static_cast<double>(count), {}, "_count");
  }
  // A family with one label.
  void by(std::string_view key, std::initializer_list<std::pair<std::string_view, uint64_t>> values) {
    for (const auto& [name, value] : values) sample(static_cast<double>(value), label(key, name));
  }

  static std::string label(std::string_view key, std::string_view value);
  const std::string& text() const { return text_; }

 private:
  std::string name_;
  std::string text_;
};

std::string Exposition::label(std::string_view key, std::string_view value) {
  std::string escaped;
  for (const char c : to_valid_utf8(value)) {
    if (c == '\\' || c == '"' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return fmt::format("{}=\"{}\"", key, escaped);
}

void add_requests(Exposition& out, const EngineStatus& status) {
  const RequestMeters& meters = status.requests;
  out.histogram("time_to_first_token_seconds", "From a request's arrival to its first token.", meters.first_token);
  out.histogram("time_between_tokens_seconds", "From one token of a reply to the next.", meters.between_tokens);
  out.histogram("queue_time_seconds", "From a request's arrival until it runs.", meters.queued);
  out.family("requests", "gauge", "Requests in the engine.");
  out.by("state", {{"running", status.running}, {"queued", status.queued}});
  const auto ended = [&](FinishReason reason) { return meters.finished[static_cast<size_t>(reason)]; };
  out.family("requests_finished_total", "counter", "Requests that the engine has ended.");
  out.by("reason", {{"stop", ended(FinishReason::kEndOfText) + ended(FinishReason::kStopString)},
                    {"length", ended(FinishReason::kLength)},
                    {"cancelled", ended(FinishReason::kCancelled)},
                    {"failed", ended(FinishReason::kFailed)}});
  out.family("tokens_total", "counter", "Tokens of prompts, cached ones included, and of replies.");
  out.by("kind", {{"prompt", meters.prompt_tokens}, {"generated", meters.generated_tokens}});
}

void add_placement(Exposition& out, const EngineStatus& status) {
  const auto tiers = [&](uint64_t EngineStatus::Tier::* field) {
    out.by("tier", {{"vram", status.kv_vram.*field}, {"host", status.kv_host.*field}, {"disk", status.kv_disk.*field}});
  };
  out.family("kv_capacity_bytes", "gauge", "The size of each KV tier.");
  tiers(&EngineStatus::Tier::capacity);
  out.family("kv_used_bytes", "gauge", "What each KV tier holds.");
  tiers(&EngineStatus::Tier::used);
  out.family("kv_hit_tokens_total", "counter", "Prompt tokens that were found in each KV tier.");
  tiers(&EngineStatus::Tier::hit_tokens);
  const ExpertCounts& experts = status.experts;
  out.family("expert_uses_total", "counter", "Uses of a routed expert by a token, by where it was computed from.");
  out.by("source", {{"vram", experts.vram_hits()}, {"link", experts.link}, {"cpu", experts.cpu}});
  out.family("expert_loads_total", "counter", "Whole experts uploaded to a GPU's cache, or read from disk.");
  out.by("kind", {{"upload", experts.uploads}, {"disk_read", experts.disk_reads}});
}

void add_balance(Exposition& out, const EngineStatus& status, bool has_gpu) {
  out.family("busy_seconds_total", "counter", "Time that each device has computed. A GPU that waits is not busy.");
  out.sample(status.all.gpu_busy(), Exposition::label("device", "gpu"));
  out.sample(status.all.cpu_busy(), Exposition::label("device", "cpu"));
  out.family("step_seconds_total", "counter", "Time spent serving, with each moment in one share.");
  for (const auto& [phase, balance] : {std::pair("prefill", &status.prefill), std::pair("decode", &status.decode)}) {
    for (int share = 0; share < kShareCount; ++share) {
      out.sample(balance->shares[share],
                 Exposition::label("phase", phase) + "," + Exposition::label("share", kShares[share].key));
    }
  }
  out.family("steps_total", "counter", "Forward passes.");
  out.by("phase", {{"prefill", status.prefill.steps}, {"decode", status.decode.steps}});
  out.family("transferred_bytes_total", "counter", "Bytes over the link to the GPU, and from and to disk.");
  out.by("path", {{"link", has_gpu ? status.all.link_bytes() : 0},
                  {"disk_read", status.all.disk_read_bytes()},
                  {"disk_write", status.all.bytes[kDiskSavingBytes]}});
}

void add_speculation(Exposition& out, const SpeculationCounts& counts) {
  out.family("draft_tokens_total", "counter", "Drafts that were verified, by what became of them.");
  out.by("result", {{"accepted", counts.accepted}, {"rejected", counts.drafted - counts.accepted}});
  out.family("draft_seconds_total", "counter", "Time spent drafting, apart from reading prompts.");
  out.sample(counts.draft_seconds);
  out.family("speculation_seconds_total", "counter",
             "What decoding took with a drafter, and what it would have taken without. Their ratio is the speedup.");
  out.sample(counts.seconds, Exposition::label("decoding", "actual"));
  out.sample(counts.plain_seconds, Exposition::label("decoding", "plain"));
}

}  // namespace

void get_metrics(const Call& call) {
  Exposition out;
  out.family("model_loaded", "gauge", "Whether each served model is loaded.");
  for (const serving::ServedModel* model : call.model.lineup().all()) {
    out.sample(call.model.residency().watch(*model) ? 1 : 0, Exposition::label("model", model->name()));
  }
  if (const auto watched = watch_model(call)) {
    const EngineInfo info = watched->engine().info();
    const EngineStatus status = watched->engine().status();
    out.family("info", "gauge", "The model that the other figures are of.");
    out.sample(1, Exposition::label("model", info.model_name) + "," + Exposition::label("device", name(info.device)));
    add_requests(out, status);
    add_placement(out, status);
    add_speculation(out, status.decode.speculation);
    add_balance(out, status, info.device != DeviceKind::kCpu);
  }
  call.exchange.reply(200, "text/plain; version=0.0.4; charset=utf-8", out.text());
}

}  // namespace moraine::api
