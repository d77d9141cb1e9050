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

}  // namespace

void get_health(const Call& call) {
  const std::string fault = call.engine.status().fault;
  if (fault.empty()) return call.exchange.reply(200, kJsonType, R"({"status":"ok"})");
  call.exchange.reply(503, kJsonType, to_text(Json{{"status", "failed"}, {"cause", fault}}));
}

void get_status(const Call& call) {
  const EngineInfo& info = call.engine.info();
  const EngineStatus status = call.engine.status();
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
  const http::MemoryBudget::Usage memory = call.exchange.budget().usage();
  const Json body = {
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
      {"request_memory", {{"capacity", memory.capacity}, {"used", memory.used}, {"waiting", memory.waiting}}},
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
  call.exchange.reply(200, kJsonType, to_text(body));
}

void get_dashboard(const Call& call) { send_dashboard(call.exchange, 200); }

// Like every route they give 503, but a browser shows the page all the same, and the page shows the progress.
bool answer_while_loading(http::Exchange& exchange, Handler handler, const std::string& error_body) {
  if (handler != get_dashboard && handler != get_status) return false;
  exchange.set_header("Retry-After", "1");
  if (handler == get_dashboard) {
    send_dashboard(exchange, 503);
    return true;
  }
  Json body = Json::parse(error_body);
  Json& loading = body["loading"] = Json::object();
  if (const std::optional<LoadState> load = LoadProgress::current()) {
    const std::optional<double> left = load->seconds_left();
    loading = {{"task", load->label},
               {"bytes", load->total_bytes},
               {"done", std::min(load->done_bytes, load->total_bytes)},
               {"seconds_left", left ? Json(*left) : Json()}};
  }
  exchange.reply(503, kJsonType, to_text(body));
  return true;
}

void take_profile(const Call& call) {
  std::chrono::duration<double> watched{profile::kDefaultSeconds};
  profile::Workload workload;
  read_body(call.exchange, [&](const Field& body) {
    if (const Field seconds = body["seconds"])
      watched = std::chrono::duration<double>(seconds.number(0, profile::kMostSeconds));
    if (const Field prompt = body["prompt"]) workload.prompt = prompt.integer(1, call.engine.info().context);
    if (const Field generate = body["generate"]) workload.generate = generate.integer(0, call.engine.info().context);
  });
  // Both waits end the profile if the client leaves.
  const auto watch = [&] { call.exchange.wait(Wakeup(), Clock::now() + std::chrono::round<Clock::duration>(watched)); };
  const auto wait = [&](const Generations& generations) { call.exchange.wait(generations.wakeup(), kNever); };
  call.exchange.reply(200, kJsonType, to_text(profile::profile_traffic(call.engine, watch, workload, wait)));
}

}  // namespace moraine::api
