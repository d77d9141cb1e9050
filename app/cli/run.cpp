#include <unistd.h>

#include <algorithm>

#include "app/cli/commands.h"
#include "app/cli/local_responder.h"
#include "app/cli/piped_prompt.h"
#include "app/cli/process.h"
#include "app/cli/remote_responder.h"
#include "app/cli/terminal_chat.h"
#include "core/log.h"
#include "engine/self_test/tested_gpu.h"
#include "hub/stored_models.h"
#include "io/config/config_file.h"
#include "io/config/model_reference.h"

namespace moraine::cli {
namespace {

bool is_stored_name(const std::string& argument) {
  return std::ranges::count(hub::stored_models(), argument, &hub::StoredModel::name) > 0;
}

// With model.path set, a lone argument that cannot be a model is the prompt.
Config read_run_settings(RunOptions& options) {
  const std::string& argument = options.model;
  std::error_code ignored;
  const bool could_be_model =
      argument.ends_with(".gguf") || is_model_reference(argument) || std::filesystem::exists(argument, ignored);
  if (options.prompt || argument.empty() || could_be_model) return read_settings(options);
  Config config = load_config(options.config_file, options.settings);
  if (config.model.path.empty() || is_stored_name(argument)) {
    config.model.path = argument;
  } else {
    options.prompt = argument;
  }
  return config;
}

// Chats, or answers once. `start` may take minutes, so it is called only when input is being gathered.
void talk(const Config& config, const RunOptions& options, const std::function<Responder()>& start) {
  const auto start_dialogue = [&] {
    Dialogue dialogue(start());
    dialogue.set_system(options.system);
    dialogue.set_thinking(options.think);
    return dialogue;
  };
  const bool has_terminal = isatty(STDIN_FILENO) != 0;
  if (has_terminal && !options.prompt) {
    LineEditor editor(options.history_file);
    Dialogue dialogue = start_dialogue();
    return converse(dialogue, editor);
  }
  const bool holds_settings = is_standard_input(options.config_file) || is_standard_input(config.model.chat_template);
  PipedPrompt prompt(options.prompt, !has_terminal && !holds_settings);
  try {
    Dialogue dialogue = start_dialogue();
    dialogue.answer(prompt.text());
  } catch (const RestartNeeded&) {
    prompt.put_back();
    throw;
  }
  prompt.report_late_input();
}

}  // namespace

void run_command(RunOptions options) {
  if (!options.url) {
    const Config config = read_run_settings(options);
    return talk(config, options, [&] { return local_responder(config, options); });
  }
  constexpr long kPatienceSeconds = 3600;  // The server may have a model to load, and a long prefill to run.
  const Config config = load_config(options.config_file, options.settings);
  ServerClient server(*options.url, config.server, kPatienceSeconds);
  settle_remote_model(server, options);
  log::info("asking {} at {}", options.model.empty() ? "the default model" : quote(options.model), server.origin());
  talk(config, options, [&] { return remote_responder(server, options); });
}

}  // namespace moraine::cli
