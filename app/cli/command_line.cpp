#include "app/cli/command_line.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <map>
#include <new>

#include "app/cli/commands.h"
#include "app/cli/completion.h"
#include "app/cli/foreign_words.h"
#include "app/cli/process.h"
#include "app/profile/workload.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/log.h"
#include "core/sampling_limits.h"
#include "engine/self_test/tested_gpu.h"

namespace moraine::cli {
namespace {

constexpr Range kCounts{0, 1 << 30};

// CLI11's own conversion reads 010 as octal, and its ranges let NaN through.
template <class T>
T parse_number(std::string_view flag, std::string_view text, Range range) {
  std::conditional_t<std::is_integral_v<T>, T, double> value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const auto real = static_cast<double>(value);
  if (error != std::errc() || end != text.data() + text.size() || !(real >= range.lowest && real <= range.highest)) {
    bad_input("{} is {}; expected a {}number from {} to {}", flag, quote(text), std::is_integral_v<T> ? "whole " : "",
              range.lowest, range.highest);
  }
  return static_cast<T>(value);
}

CLI::Option* add_text(CLI::App& command, const std::string& name, const std::string& help,
                      const std::function<void(const std::string&)>& store) {
  return command.add_option(name)->description(help)->type_name("TEXT")->each(store);
}

// `target` is a T, whose value is shown as the default, or an optional one.
template <class T, class Target>
void add_number(CLI::App& command, const std::string& flag, Target& target, Range range, const std::string& help) {
  CLI::Option* option = add_text(command, flag, help, [&target, flag, range](const std::string& text) {
    target = parse_number<T>(flag, text, range);
  });
  option->type_name(std::is_integral_v<T> ? "N" : "X")->take_last();
  if constexpr (std::is_same_v<T, Target>) option->default_str(fmt::format("{}", target));
}

template <class Options>
struct Command {
  CLI::App& parser;
  Options& options;  // alive as long as the parser is
};

template <class Options>
Command<Options> add_command(CLI::App& app, const std::string& name, const std::string& help,
                             std::function<void(const Options&)> body) {
  const auto options = std::make_shared<Options>();
  CLI::App& parser = *app.add_subcommand(name, help);
  parser.callback([options, run = std::move(body)] { run(*options); });
  if constexpr (std::is_base_of_v<ModelOptions, Options>) {
    parser
        .add_option("MODEL", options->model,
                    "A GGUF file or folder, a name from `list`, hf:ORG/REPO[:QUANT] or ollama:NAME[:TAG]")
        ->type_name("");
  }
  if constexpr (std::is_base_of_v<ConfigOptions, Options>) {
    parser.add_option("--config", options->config_file, "A TOML file; `moraine config` prints every key")
        ->type_name("FILE");
    parser.add_option("--set", options->settings, "Sets a key, such as cpu.threads=8, over the file; repeatable")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
  }
  return {parser, *options};
}

CLI::Option* add_optional(CLI::App& command, const std::string& name, std::optional<std::string>& target,
                          const std::string& help) {
  return add_text(command, name, help, [&target](const std::string& text) { target = text; });
}

void add_serve(CLI::App& app) {
  auto [parser, options] = add_command<ServeOptions>(
      app, "serve", "Serve a model, or all that are stored, with the OpenAI, Anthropic and Ollama APIs", serve_command);
  add_optional(parser, "--host", options.host, "The address to listen on (default 127.0.0.1)")->take_last();
  add_number<int>(parser, "--port", options.port, {0, 65535}, "The port (default 8080); 0 takes any free one");
}

void add_run(CLI::App& app) {
  auto [parser, options] = add_command<RunOptions>(app, "run", "Answer a prompt, or chat in the terminal", run_command);
  SamplingSettings& sampling = options.sampling;
  add_optional(parser, "PROMPT", options.prompt, "Follows any piped input. With neither, a terminal starts a chat")
      ->type_name("");
  CLI::Option* system = parser.add_option("--system", options.system, "A system message");
  CLI::Option* url =
      add_optional(parser, "--url", options.url, "Use this running server; MODEL is then a name that it serves")
          ->type_name("URL");
  parser.add_flag("--raw", options.raw, "Continue the prompt as plain text, with no chat template")
      ->excludes(system)
      ->excludes(url);
  parser.add_option("--history", options.history_file, "Keep the chat's lines in this private file, for Up and Ctrl-R")
      ->type_name("FILE");
  parser.add_option("--think", options.think, "Switches reasoning on or off, or sets its effort")
      ->check(CLI::IsMember(std::vector<std::string>(kThinkWords.begin(), kThinkWords.end())));
  add_number<int>(parser, "--max-tokens", sampling.max_tokens, kCounts,
                  "The longest reply (default: until the context is full)");
  add_number<double>(parser, "--temperature", sampling.temperature, kTemperatureRange, "0 is greedy");
  add_number<int>(parser, "--top-k", sampling.top_k, kCounts, "Keep this many tokens; 0 keeps all");
  add_number<double>(parser, "--top-p", sampling.top_p, kProbabilityRange, "Keep tokens up to this total probability");
  add_number<double>(parser, "--min-p", sampling.min_p, kProbabilityRange, "Keep tokens this likely, beside the best");
  add_number<double>(parser, "--repeat-penalty", sampling.repeat_penalty, kRepeatPenaltyRange,
                     "Above 1, discourages recent tokens");
  add_number<double>(parser, "--frequency-penalty", sampling.frequency_penalty, kPenaltyRange,
                     "Subtracted for each use of a token");
  add_number<double>(parser, "--presence-penalty", sampling.presence_penalty, kPenaltyRange,
                     "Subtracted once a token is used");
  add_number<uint64_t>(parser, "--seed", options.generation.sampling.seed, {0, 0x1p64}, "Makes the reply repeatable");
  parser.add_option("--stop", options.generation.stop, "Ends the reply before this text; repeatable")
      ->allow_extra_args(false);
}

void add_bench(CLI::App& app) {
  auto [parser, options] =
      add_command<BenchOptions>(app, "bench", "Measure speed beside this machine's limits", bench_command);
  const auto store_prompts = [&prompts = options.prompts](const std::string& list) {
    for (const std::string_view item : ascii::split(list, ',')) {
      prompts.push_back(parse_number<int>("--prompt", ascii::trim(item), kCounts));
    }
  };
  add_text(parser, "--prompt",
           fmt::format("Prompt lengths (default {}); 0 skips prefill", BenchOptions::kDefaultPrompt), store_prompts)
      ->type_name("N,N")
      ->take_all();
  add_number<int>(parser, "--generate", options.generate, kCounts,
                  fmt::format("Tokens to decode (default {}); 0 skips decode", BenchOptions::kDefaultGenerate));
  add_number<int>(parser, "--depth", options.depth, kCounts, "Tokens of context before decode");
  add_number<int>(parser, "--sequences", options.sequences, {1, 256}, "Different requests to decode at once");
  add_number<int>(parser, "--repeat", options.repeat, {1, 1000}, "Runs of each, of which the median is reported");
  parser.add_flag("--json", options.json, "Print one JSON object");
}

void add_profile(CLI::App& app) {
  auto [parser, options] = add_command<ProfileOptions>(
      app, "profile", "Show where each token's time goes, and what to change", profile_command);
  parser.add_option("--url", options.url, "Watch this running server instead of loading a model")->type_name("URL");
  parser.add_option("--output", options.output, "The folder for report.html, trace.json and summary.json")
      ->type_name("DIR")
      ->capture_default_str();
  add_number<double>(parser, "--seconds", options.seconds, {0, profile::kMostSeconds},
                     fmt::format("How long to watch the server (default {})", profile::kDefaultSeconds));
  add_number<int>(parser, "--prompt", options.prompt, {1, kCounts.highest}, "The prompt's length (default 512)");
  add_number<int>(parser, "--generate", options.generate, kCounts, "Tokens to decode (default 64)");
}

void add_perplexity(CLI::App& app) {
  auto [parser, options] = add_command<PerplexityOptions>(
      app, "perplexity", "Score a text, to judge a quant or a kv.type", perplexity_command);
  parser.add_option("TEXTFILE", options.text_file, "The text")->type_name("")->required();
  add_optional(parser, "--against", options.against,
               "Adds the KL divergence from this reference: a model, or kv.type=f16")
      ->type_name("OTHER");
  parser.add_flag("--json", options.json, "Print one JSON object");
}

void add_plan(CLI::App& app) {
  auto [parser, options] =
      add_command<PlanOptions>(app, "plan", "Show what goes where, and how fast, without loading", plan_command);
  parser.add_option("--machine", options.machine_file, "Plan for the machine that this TOML file describes")
      ->type_name("FILE");
  parser.add_flag("--json", options.json, "Print one JSON object");
}

void add_pull(CLI::App& app) {
  auto [parser, options] = add_command<PullOptions>(
      app, "pull", "Download hf:ORG/REPO[:QUANT] from Hugging Face, or update it, and print its path", pull_command);
  parser.add_flag("--verify", options.verify, "Also check the files that are cached, and replace any that is damaged");
}

void add_list(CLI::App& app) {
  auto [parser, options] =
      add_command<ListOptions>(app, "list", "Show the downloaded and imported models, with their sizes", list_command);
  parser.add_flag("--json", options.json, "Print one JSON object");
}

void add_remove(CLI::App& app) {
  auto [parser, options] =
      add_command<RemoveOptions>(app, "remove", "Delete downloaded or imported models, with their KV", remove_command);
  parser.add_option("MODELS", options.models, "Names as `moraine list` shows them")->type_name("")->required();
}

void add_ps_and_stop(CLI::App& app) {
  const auto add_url = [](CLI::App& parser, std::string& url) {
    parser.add_option("--url", url, "The server (default: that of server.host and server.port)")->type_name("URL");
  };
  auto ps = add_command<PsOptions>(app, "ps", "Show the models that a running server has loaded", ps_command);
  add_url(ps.parser, ps.options.url);
  ps.parser.add_flag("--json", ps.options.json, "Print one JSON object");

  auto stop = add_command<StopOptions>(app, "stop", "Make a running server unload a model", stop_command);
  stop.parser.add_option("NAME", stop.options.name, "As `moraine ps` shows it")->type_name("")->required();
  add_url(stop.parser, stop.options.url);
}

void add_doctor(CLI::App& app) {
  auto [parser, options] =
      add_command<DoctorOptions>(app, "doctor", "Check this machine, and say how to fix each fault", doctor_command);
  parser.add_flag("--json", options.json, "Print one JSON object");
}

void add_import(CLI::App& app) {
  auto [parser, options] =
      add_command<ImportCommandOptions>(app, "import", "Turn a folder of safetensors into a GGUF file", import_command);
  parser.add_option("FOLDER", options.folder, "Holds config.json, tokenizer.json and the weights")
      ->type_name("")
      ->required();
  parser.add_option("OUTPUT", options.output, "The GGUF file to write")->type_name("")->required();
  parser.add_option("--type", options.type, "How the matrices are stored; by default q8_0, or f16 for an encoder")
      ->transform(CLI::IsMember({"q8_0", "bf16", "f16"}, CLI::ignore_case));
  parser.add_flag("--force", options.force, "Replace OUTPUT if it exists");
}

void add_kv(CLI::App& app) {
  CLI::App& kv = *app.add_subcommand("kv", "Inspect or empty the KV cache on disk")->require_subcommand(1);
  const auto add = [&](const std::string& name, const std::string& help, void (*body)(const KvOptions&)) {
    auto [parser, options] = add_command<KvOptions>(kv, name, help, body);
    parser.add_flag("--json", options.json, "Print one JSON object");
  };
  add("list", "Show what each model has in kv.dir", kv_list_command);
  add("verify", "Read and check all that is in kv.dir; the exit status is 1 if any is damaged", kv_verify_command);
  add("clear", "Remove every model's blocks from kv.dir", kv_clear_command);

  auto [parser, options] = add_command<KvReplayOptions>(
      kv, "replay", "Run the paging policy over a recorded trace, beside LRU", kv_replay_command);
  parser.add_option("TRACE", options.trace, "JSON lines, each with input_length and hash_ids")
      ->type_name("FILE")
      ->required();
  add_number<int64_t>(parser, "--capacity-tokens", options.capacity_tokens, {0, 0x1p53}, "The size of the cache");
  parser.get_option("--capacity-tokens")->required();
  parser.add_flag("--json", options.json, "Print one JSON object");
}

void add_tools(CLI::App& app) {
  app.add_subcommand("config", "Print a commented TOML file with every key and its default")->callback(config_command);
  add_command<ModelOptions>(app, "tokenize", "Turn standard input into a model's token ids", tokenize_command);

  auto [parser, options] = add_command<TemplateOptions>(
      app, "template", "Render a Jinja template with the JSON object on standard input", template_command);
  parser.add_option("FILE", options.file, "A chat template")->type_name("")->required();
  add_optional(parser, "--now", options.now, "The time that strftime_now reports")->type_name("ISO8601");
}

// For the end of a command's --help.
void add_examples(CLI::App& app) {
  const std::map<std::string, std::vector<const char*>> examples = {
      {"serve",
       {"model.gguf", "", "model.gguf --set models.embedder.path=bge-m3.gguf",
        "--config moraine.toml --host 0.0.0.0 --set server.api_key=KEY"}},
      {"run",
       {"model.gguf", R"(model.gguf "Why is the sky blue?" --temperature 0)", "model.gguf Summarise < notes.txt",
        "--url http://127.0.0.1:8080"}},
      {"pull", {"hf:unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M", "hf:HuggingFaceTB/SmolLM2-135M-Instruct --verify"}},
      {"list", {"--json"}},
      {"remove", {"unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M HuggingFaceTB/SmolLM2-135M-Instruct"}},
      {"ps", {"--url http://127.0.0.1:8080"}},
      {"stop", {"unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M"}},
      {"import", {"SmolLM2-135M-Instruct smollm2.gguf"}},
      {"plan", {"model.gguf --set model.context=131072", "model.gguf --machine machine.toml --json"}},
      {"doctor", {"--config moraine.toml"}},
      {"bench", {"model.gguf --prompt 512,1024 --generate 64"}},
      {"profile", {"model.gguf --output report", "--url http://127.0.0.1:8080 --seconds 10"}},
      {"perplexity",
       {"q4.gguf text.txt --against q8.gguf", "model.gguf text.txt --set kv.type=q8_0 --against kv.type=f16"}},
      {"kv", {"list", "verify --config moraine.toml"}},
      {"config", {"> moraine.toml"}},
      {"tokenize", {"model.gguf < prompt.txt"}},
      {"template", {"chat.jinja < variables.json"}},
  };
  for (const auto& [name, lines] : examples) {
    std::string text = "Examples:";
    for (const char* line : lines) text += fmt::format("\n  moraine {}{}{}", name, *line == 0 ? "" : " ", line);
    app.get_subcommand(name)->footer(text);
  }
}

CommandOutline outline_of(const CLI::App& command) {
  CommandOutline outline{command.get_name(), command.get_description()};
  for (const CLI::Option* option : command.get_options()) {
    outline.arguments.push_back({option->get_name(), option->get_description(),
                                 option->get_items_expected_max() == 0 ? "" : option->get_type_name()});
  }
  for (const CLI::App* inner : command.get_subcommands({})) outline.commands.push_back(outline_of(*inner));
  return outline;
}

void parse_and_run(const std::vector<std::string>& arguments) {
  CLI::App app("Moraine runs Mixture-of-Experts models that are larger than the GPU's memory.", "moraine");
  app.get_formatter()->column_width(32);
  app.set_version_flag("--version", "moraine " MORAINE_VERSION);
  app.require_subcommand(0, 1);
  add_serve(app);
  add_run(app);
  add_pull(app);
  add_list(app);
  add_remove(app);
  add_ps_and_stop(app);
  add_plan(app);
  add_doctor(app);
  add_bench(app);
  add_profile(app);
  add_perplexity(app);
  add_import(app);
  add_kv(app);
  add_tools(app);
  add_examples(app);
  app.footer(R"(Examples:
  moraine run model.gguf "Why is the sky blue?"
  moraine serve model.gguf --port 8080 --set model.context=32768

`moraine COMMAND --help` lists a command's options.
Exit status: 0 done, 2 bad input, 3 does not fit or the device is unusable, 1 anything else.)");

  // It is no command of the parser's, since its words are an unfinished command line.
  if (arguments.size() > 1 && arguments[1] == "__complete") {
    return print(complete(outline_of(app), std::vector<std::string>(arguments.begin() + 2, arguments.end())));
  }

  const std::string advice = advice_for_foreign_words(outline_of(app), std::span(arguments).subspan(1));
  if (!advice.empty()) bad_input("{}", advice);

  const auto help_command = [&] {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    return chosen.empty() ? "moraine --help" : fmt::format("moraine {} --help", chosen.front()->get_name());
  };
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend() - 1));  // CLI11 takes them last first.
    if (app.get_subcommands().empty()) bad_input("no command was given; see `{}`", help_command());
  } catch (const CLI::CallForVersion& version) {
    print(fmt::format("{}\n", version.what()));
  } catch (const CLI::Success&) {
    print(app.help());
  } catch (const CLI::ExtrasError&) {
    std::vector<std::string> extras = app.remaining(true);
    std::erase(extras, "--");
    const std::string first = extras.empty() ? "--" : extras.front();
    if (app.got_subcommand("serve") && !first.starts_with('-')) {
      bad_input("unexpected argument {}; a further model is given as --set models.NAME.path=MODEL", quote(first));
    }
    const char* what = first.starts_with('-')          ? "unknown option"
                       : app.get_subcommands().empty() ? "unknown command"
                                                       : "unexpected argument";
    bad_input("{} {}; see `{}`", what, quote(first), help_command());
  } catch (const CLI::ParseError& error) {
    bad_input("{}; see `{}`", error.what(), help_command());
  }
}

}  // namespace

int main(int argc, char** argv) {
  never_die_by_signal();
  raise_open_file_limit();
  exit_on_signal(static_cast<int>(Fault::kInternal));
  const std::vector<std::string> arguments = take_arguments(argc, argv);
  try {
    parse_and_run(arguments);
    return 0;
  } catch (const RestartNeeded& cause) {
    log::warning("{}; starting again, since only a new process can use that GPU", cause.what());
    print_error(fmt::format("cannot start again ({}): try --set gpu.graphs=off", restart(arguments)));
    std::_Exit(static_cast<int>(Fault::kDoesNotFit));  // The driver's exit handlers could wait for the GPU.
  } catch (const Error& error) {
    print_error(error.what());
    return static_cast<int>(error.fault());
  } catch (const std::bad_alloc&) {
    print_error("out of memory");
    return static_cast<int>(Fault::kDoesNotFit);
  } catch (const std::exception& error) {
    const auto* refusal = dynamic_cast<const std::system_error*>(&error);
    const bool no_thread = refusal != nullptr && refusal->code() == std::errc::resource_unavailable_try_again;
    print_error(no_thread
                    ? "the system refused to start a thread: raise `ulimit -u`, `ulimit -v` or the cgroup's pids.max"
                    : error.what());
    return static_cast<int>(Fault::kInternal);
  }
}

}  // namespace moraine::cli
