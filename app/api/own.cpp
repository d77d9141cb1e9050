#include "app/api/reading.h"
#include "app/api/routes.h"
#include "app/profile/document.h"
#include "app/profile/workload.h"
#include "app/web/pages.h"
#include "core/progress.h"

namespace moraine::api {
namespace {

Json describe(const EngineStatus::Tier& tier) {
  return {{"capacity", tier.capacity}, {"used", tier.used}, {"hit_tokens", tier.hit_tokens}};
}

void send_dashboard(http::Exchange& exchange, int status) {
  exchange.set_header("Content-Security-Policy",
                      "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
                      "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'");
  exchange.reply(status, "text/html; charset=utf-8",
                 web::with_data(web::kDashboardPage, {{"shares", profile::describe_shares()}}));
}

Json describe_load() {
  const std::optional<LoadState> load = LoadProgress::current();
  if (!load) return Json::object();
  const std::optional<double> left = load->seconds_left();
  return {{"task", load->label},
          {"bytes", load->total_bytes},
          {"done", std::min(load->done_bytes, load->total_bytes)},
          {"seconds_left", left ? Json(*left) : Json()}};
}

Json describe(const Engine& engine) {
  const EngineInfo info = engine.info();
  const EngineStatus status = engine.status();
  Json disk = describe(status.kv_disk);
  disk["io"] = info.disk_io;
  Json vram = describe(status.kv_vram);
  vram["borrowed"] = status.borrowed_vram;
  Json prompts = Json::array();
  for (const PromptProgress& prompt : status.prompts) {
    prompts.push_back({{"tokens", prompt.tokens},
                       {"done", static_cast<int>(prompt.done)},
                       {"seconds", prompt.seconds},
                       {"seconds_left", prompt.seconds_left}});
  }
  Json gpus = Json::array();
  for (const uint64_t hits : status.experts.gpu_hits) gpus.push_back({{"hits", hits}});
  return {
      {"device", name(info.device)},
      {"device_name", info.device_name},
      {"model", info.model_name},
      {"architecture", info.architecture},
      {"context", info.context},
      {"threads", info.threads},
      {"isa", info.isa},
      {"requests",
       {{"running", status.running},
        {"queued", status.queued},
        {"parallel", info.parallel},
        {"queue_limit", info.queue_limit}}},
      {"prompts", prompts},
      {"kv", {{"vram", vram}, {"host", describe(status.kv_host)}, {"disk", disk}}},
      {"experts",
       {{"vram_hits", status.experts.vram_hits()},
        {"cpu", status.experts.cpu},
        {"link", status.experts.link},
        {"disk_reads", status.experts.disk_reads},
        {"uploads", status.experts.uploads},
        {"mode", info.expert_mode},
        {"gpus", gpus}}},
      {"tokens", {{"prompt", status.requests.prompt_tokens}, {"generated", status.requests.generated_tokens}}},
      {"speculation", profile::describe(info.drafter, status.decode.speculation)},
      {"balance", {{"decode", profile::describe(status.decode)}, {"prefill", profile::describe(status.prefill)}}},
  };
}

}  // namespace

std::unique_ptr<serving::Residency::Lease> watch_model(const Call& call) {
  serving::Residency& residency = call.model.residency();
  if (const std::string name = call.exchange.query("model"); !name.empty()) {
    const serving::ServedModel* model = call.model.lineup().find(name);
    auto watched = model != nullptr ? residency.watch(*model) : nullptr;
    if (!watched) throw http::HttpError(404, fmt::format("no model named {} is loaded", quote(name)));
    return watched;
  }
  std::vector<serving::Residency::Loaded> loaded = residency.loaded();
  loaded.insert(loaded.begin(), {call.model.lineup().main()});
  for (const serving::Residency::Loaded& each : loaded) {
    if (auto watched = each.model != nullptr ? residency.watch(*each.model) : nullptr) return watched;
  }
  return nullptr;
}

void get_health(const Call& call) {
  for (const serving::Residency::Loaded& each : call.model.residency().loaded()) {
    const auto watched = call.model.residency().watch(*each.model);
    const std::string fault = watched ? watched->engine().status().fault : "";
    if (!fault.empty())
      return call.exchange.reply(503, kJsonType, to_text(Json{{"status", "failed"}, {"cause", fault}}));
  }
  call.exchange.reply(200, kJsonType, R"({"status":"ok"})");
}

void get_status(const Call& call) {
  Json body = Json::object();
  if (const auto watched = watch_model(call)) body = describe(watched->engine());
  const http::MemoryBudget::Usage memory = call.exchange.budget().usage();
  body["request_memory"] = {{"capacity", memory.capacity}, {"used", memory.used}, {"waiting", memory.waiting}};
  Json models = Json::array();
  for (const serving::ServedModel* model : call.model.lineup().all()) {
    const EngineInfo info = model->info();
    const bool is_loaded = call.model.residency().watch(*model) != nullptr;
    models.push_back({{"name", info.model_name},
                      {"kind", name(info.kind)},
                      {"loaded", is_loaded},
                      {"ram", is_loaded ? info.ram_bytes : 0},
                      {"vram", is_loaded ? info.vram_bytes : 0}});
  }
  body["models"] = std::move(models);
  if (Json load = describe_load(); !load.empty()) body["loading"] = std::move(load);
  call.exchange.reply(200, kJsonType, to_text(body));
}

void get_dashboard(const Call& call) { send_dashboard(call.exchange, 200); }

// Like every route they give 503, but a browser shows the page all the same, and the page shows the progress.
bool answer_while_loading(http::Exchange& exchange, Handler handler, const std::string& error_body) {
  if (handler == get_chat_page) {
    send_chat_page(exchange);
    return true;
  }
  if (handler != get_dashboard && handler != get_status) return false;
  exchange.set_header("Retry-After", "1");
  if (handler == get_dashboard) {
    send_dashboard(exchange, 503);
    return true;
  }
  Json body = Json::parse(error_body);
  body["loading"] = describe_load();
  exchange.reply(503, kJsonType, to_text(body));
  return true;
}

void take_profile(const Call& call) {
  const auto model = watch_model(call);
  if (!model) bad_input("no model is loaded, so there is nothing to profile");
  Engine& engine = model->engine();
  std::chrono::duration<double> watched{profile::kDefaultSeconds};
  profile::Workload workload;
  read_body(call.exchange, [&](const Field& body) {
    if (const Field seconds = body["seconds"])
      watched = std::chrono::duration<double>(seconds.number(0, profile::kMostSeconds));
    if (const Field prompt = body["prompt"]) workload.prompt = prompt.integer(1, engine.info().context);
    if (const Field generate = body["generate"]) workload.generate = generate.integer(0, engine.info().context);
  });
  // Both waits end the profile if the client leaves.
  const auto watch = [&] { call.exchange.wait(Wakeup(), Clock::now() + std::chrono::round<Clock::duration>(watched)); };
  const auto wait = [&](const Generations& generations) { call.exchange.wait(generations.wakeup(), kNever); };
  call.exchange.reply(200, kJsonType, to_text(profile::profile_traffic(engine, watch, workload, wait)));
}

}  // namespace moraine::api
