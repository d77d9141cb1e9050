// Words with form feeds between them. They are read as a command line, as names of models, as the lines of a chat, as
// the pieces of a server's stream, and as durations.
#include <algorithm>
#include <string>
#include <vector>

#include "app/api/keep_alive.h"
#include "app/cli/chat_input.h"
#include "app/cli/event_stream.h"
#include "app/cli/foreign_words.h"
#include "fuzz/fuzzer.h"
#include "hub/stored/names.h"

namespace moraine::fuzz {
namespace {

using Words = std::vector<std::string>;

bool is_safe_to_paste(std::string_view advice) {
  return std::ranges::all_of(advice, [](char c) { return c >= ' ' && c <= '~' && c != '$' && c != '&' && c != '|'; });
}

void try_command_line(const Words& words) {
  const cli::CommandOutline run{.name = "run",
                                .arguments = {{.name = "MODEL"}, {.name = "--set", .value = "KEY=VALUE"}}};
  const cli::CommandOutline program{.commands = {run}};
  require(is_safe_to_paste(cli::advice_for_foreign_words(program, words)));
  for (const std::string& word : words) require(is_safe_to_paste(hub::advice_for_name(word)), word);
}

void try_chat(const Words& lines) {
  cli::ChatInputReader reader;
  for (const std::string& line : lines) {
    const bool is_plain = !reader.is_in_block() && !line.empty() && line.find_first_of("/\"\n") == std::string::npos;
    const std::optional<cli::ChatInput> input = reader.add(line);
    require(input.has_value() != reader.is_in_block());
    if (is_plain) require(input == cli::ChatInput{.text = line}, line);
  }
}

void try_events(const Words& pieces) {
  cli::EventStream stream;
  Words events;
  std::string whole;
  for (const std::string& piece : pieces) {
    std::ranges::move(stream.add(piece), std::back_inserter(events));
    whole += piece;
  }
  require(events == cli::EventStream().add(whole));
}

}  // namespace

void try_input(Input input) {
  Words words;
  while (!input.empty()) words.emplace_back(input.part());
  try_command_line(words);
  try_chat(words);
  try_events(words);
  for (const std::string& word : words) {
    const double seconds = api::parse_duration(word).value_or(0);
    require(word.starts_with('-') ? seconds <= 0 : seconds >= 0, word);
  }
}

}  // namespace moraine::fuzz
