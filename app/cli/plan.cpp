#include <fmt/ranges.h>

#include "app/cli/commands.h"
#include "app/cli/plan_company.h"
#include "app/cli/plan_table.h"
#include "app/cli/process.h"
#include "app/cli/wrap.h"
#include "engine/encode/encoder_hosting.h"
#include "engine/loading.h"
#include "engine/model_text.h"
#include "engine/plan/report.h"
#include "engine/plan/scratch.h"
#include "engine/sampling_defaults.h"
#include "engine/speculate/drafter_file.h"
#include "hub/model_source.h"
#include "io/json.h"

namespace moraine::cli {
namespace {

Json describe(const Plan::Budget& budget) {
  return {{"capacity", budget.capacity}, {"used", budget.used()}, {"dense", budget.dense},
          {"experts", budget.experts},   {"kv", budget.kv},       {"scratch", budget.scratch},
          {"drafter", budget.drafter}};
}

Json describe(const Plan::Speculation& speculation) {
  if (speculation.drafter == DrafterKind::kOff) return {{"drafter", name(speculation.drafter)}};
  return {{"drafter", name(speculation.drafter)},
          {"most_tokens", speculation.most_drafts},
          {"assumed_acceptance", Plan::Speculation::kUsualAcceptance},
          {"predicted_tokens", speculation.drafts},
          {"predicted_decode_tps", speculation.decode}};
}

Json describe(const Plan::Speeds& speeds) {
  Json depths = Json::array();
  for (const auto& [tokens, decode] : speeds.depths) depths.push_back({{"tokens", tokens}, {"decode_tps", decode}});
  return {{"decode_tps", speeds.decode},
          {"prefill_tps", speeds.prefill},
          {"prefill_tokens", speeds.prompt},
          {"depths", depths},
          {"mean_decode_tps", speeds.mean_decode},
          {"overall", speeds.overall},
          {"first_token", {{"prompt_tokens", speeds.long_prompt}, {"seconds", speeds.first_token_seconds}}}};
}

Json describe(const std::vector<ShownRate>& rates) {
  Json list = Json::array();
  for (const auto& [what, rate, is_flops] : rates) {
    list.push_back(
        {{"name", what}, {is_flops ? "flops" : "bytes_per_second", rate.value}, {"source", name(rate.source)}});
  }
  return list;
}

Json as_json(const PlanInputs& inputs, const Plan& plan) {
  const auto& [model, machine, config] = inputs;
  Json gpus = Json::array();
  for (int place = 0; place < std::ssize(plan.choice.gpus); ++place) {
    const Machine::Gpu& gpu = plan.choice.gpus[place];
    Json entry = describe(shown_budget(plan, place, config));
    const auto partition = std::ranges::find(plan.partitions, place, &Plan::Partition::place);
    const bool has_layers = partition != plan.partitions.end();
    entry["shared"] = plan.lendable(place);
    entry["layers"] = has_layers ? partition->layers.layers() : 0;
    entry["first_layer"] = has_layers ? Json(partition->layers.first.layer) : Json();
    entry["index"] = plan.choice.number(place);
    entry["primary"] = place == 0;
    entry["name"] = gpu.name;
    entry["link"] = gpu.link.value;
    if (plan.choice.kind == DeviceKind::kCuda) entry["bandwidth"] = gpu.bandwidth.value;
    gpus[plan.choice.report_index(place)] = std::move(entry);
  }
  Json host = describe(plan.host);
  host["bandwidth"] = machine.host.bandwidth.value;
  host["isa"] = machine.host.isa;
  host["unified"] = machine.host.is_unified;
  host["table"] = plan.host.table;
  host["requests"] = client_room(plan).request_bytes;
  std::vector<std::string> notes = plan.warnings;
  notes.insert(notes.end(), plan.notes.begin(), plan.notes.end());
  return {{"fits", true},
          {"device", name(plan.choice.kind)},
          {"context", plan.kv.context},
          {"kv_bytes_per_token", plan.kv_bytes_per_token()},
          {"parallel", plan.kv.slots},
          {"connections", client_room(plan).connections},
          {"chunk", plan.limits.rows},
          {"pass", plan.limits.most_rows()},
          {"threads", plan.threads},
          {"expert_mode", plan.host_mode() ? Json(name(plan.host_mode().value())) : Json()},
          {"gpus", gpus},
          {"host", host},
          {"disk",
           {{"capacity", plan.disk.capacity},
            {"used", plan.disk.used()},
            {"experts", plan.experts_on_disk},
            {"table", plan.table_on_disk},
            {"kv", plan.disk.kv},
            {"bandwidth", machine.disk.bandwidth.value}}},
          {"predicted", describe(plan.predicted)},
          {"rates", describe(rates_behind(machine, plan))},
          {"speculation", describe(plan.speculation)},
          {"notes", notes}};
}

std::string as_text(const DoesNotFit& refusal) {
  std::string text = wrap("It does not fit: ", refusal.reason() + ".");
  if (refusal.settings().empty())
    return text + "\nNo setting helps: free some memory, or use a smaller quantisation.\n";
  text += "\nIt fits with:\n ";
  for (const std::string& setting : refusal.settings()) text += " --set " + setting;
  return text + "\n";
}

// `make` gives the plan as JSON or as text, whichever is wanted.
void show(bool json, const PlannedCompany& others, const std::function<Json()>& make) {
  try {
    Json plan = make();
    if (json) plan["models"] = others.models;
    print(json ? to_text(plan, 2) + "\n" : plan.get<std::string>() + others.text);
  } catch (const DoesNotFit& refusal) {
    const Json object = {{"fits", false}, {"reason", refusal.reason()}, {"try", refusal.settings()}};
    print(json ? to_text(object, 2) + "\n" : as_text(refusal));
    if (json) throw;
    fail(Fault::kDoesNotFit, "the model does not fit");
  }
}

Json describe_encoder(const EngineInfo& info, const EncoderPlan& plan, bool json) {
  if (json) {
    return {{"fits", true},
            {"device", name(plan.choice.kind)},
            {"kind", name(info.kind)},
            {"context", plan.context},
            {"gpus", plan.has_gpu() ? Json::array({describe(plan.gpu)}) : Json::array()},
            {"host", describe(plan.host)},
            {"notes", plan.fit.falls_back ? Json::array({plan.warning}) : Json::array()}};
  }
  return fmt::format("It fits: {} ({}, {}), an encoder for {}.\n\n{}\n{}", quote(info.model_name), info.architecture,
                     format_bytes(info.facts.file_bytes), info.kind == ModelKind::kRerank ? "reranking" : "embeddings",
                     fmt::join(moraine::describe(plan), "\n"),
                     plan.fit.falls_back ? wrap("Warning  ", plan.warning) : "");
}

void show_encoder(const Config& config, const std::optional<Machine>& described, const PlannedCompany& others,
                  bool json) {
  const EncoderHosting encoder(config);
  show(json, others, [&] {
    if (described)
      return describe_encoder(encoder.describe(), encoder.plan(in_company(*described, others.company)), json);
    Devices devices(config, encoder.scope());
    devices.join(others.company);
    return describe_encoder(encoder.describe(), encoder.plan_here(devices), json);
  });
}

void show_decoder(const Config& config, const std::optional<Machine>& described, const PlannedCompany& others,
                  bool json) {
  const ModelFile file(config.model.path);
  const ModelText text(file, config.model.chat_template);     // Refuses the tokenizers and templates that serve would.
  sampling_defaults(config.sampling, file.files.metadata());  // Refuses the sampling values that serve would.
  const std::unique_ptr<ModelFile> drafter = open_drafter(file, config);
  const ModelOutline model = outline_of(file, drafter.get());
  const auto spell = [&](const Machine& machine, const Plan& plan) {
    return json ? as_json({model, machine, config}, plan) : Json(plan_table(file, {model, machine, config}, plan));
  };
  if (described) {
    const Machine machine = in_company(*described, others.company);
    return show(json, others, [&] { return spell(machine, make_plan(model, machine, config)); });
  }
  Devices devices(config, scope_of(file, config, drafter.get()));
  devices.join(others.company);
  devices.learn_host_rate();
  devices.learn_decode_rate(model);
  devices.recall_disk_rate(file.files);
  show(json, others, [&] { return spell(devices.machine(), plan_here(model, devices, config)); });
}

}  // namespace

void plan_command(const PlanOptions& options) {
  Config config = read_any_settings(options);
  if (config.models.empty()) require_model(config);
  hub::HeaderOnlyFiles header_only, drafter_header;
  locate_drafter(config, &drafter_header);
  if (!config.model.path.empty())
    config.model.path = locate_model(config.model.path, hub::Refresh::kNever, &header_only);
  std::optional<Machine> described;
  if (!options.machine_file.empty()) described = machine_from(read_machine_file(options.machine_file), config);
  const PlannedCompany others(config, described);
  (is_encoder(config.model.path) ? show_encoder : show_decoder)(config, described, others, options.json);
}

}  // namespace moraine::cli
