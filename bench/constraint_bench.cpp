// What a constrained reply costs on the host, with the vocabulary of the GGUF file that MORAINE_VOCABULARY names.
#include <benchmark/benchmark.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "engine/generation.h"
#include "io/gguf/gguf.h"
#include "text/grammar/constraint.h"
#include "text/tokenizer.h"

namespace moraine {
namespace {

constexpr std::string_view kReply = R"({
  "title": "The retreat of the Aletsch glacier",
  "year": 2024,
  "entities": [
    {"name": "Aletsch", "kind": "place", "note": "The largest glacier of the Alps, which has lost over a kilometre of its length within living memory and leaves a moraine for every pause."},
    {"name": "Louis Agassiz", "kind": "person", "note": "He argued that ice had once covered much of Europe, and spent summers in a hut on the ice to measure how quickly it flows."}
  ]
})";

// `text` is the schema of every string.
std::string report_schema(std::string_view text) {
  return fmt::format(R"({{"type": "object", "required": ["title", "year", "entities"], "properties": {{
    "title": {0}, "year": {{"type": "integer", "minimum": 1800, "maximum": 2100}},
    "entities": {{"type": "array", "items": {{"$ref": "#/$defs/Entity"}}}}}},
    "$defs": {{"Entity": {{"type": "object", "required": ["name", "kind", "note"],
                           "properties": {{"name": {0}, "kind": {{"enum": ["person", "place"]}}, "note": {0}}}}}}}}})",
                     text);
}

// Each iteration is a new request: it compiles the schema, and masks the logits before every token.
void constrained_reply(benchmark::State& state, const std::string& schema_text) {
  const char* path = std::getenv("MORAINE_VOCABULARY");
  if (!path) return state.SkipWithError("set MORAINE_VOCABULARY to a GGUF file");
  static const Tokenizer tokenizer(read_gguf(path).metadata);
  static const Constrainer constrainer(tokenizer);
  const auto schema = nlohmann::ordered_json::parse(schema_text);
  const ReplyDemands demands{.schema = &schema, .strict = true, .start = ReplyStart::kContent};
  constrainer.compile(detect_syntax(""), demands);  // indexes the vocabulary

  const std::vector<TokenId> tokens = tokenizer.encode(kReply);
  while (state.KeepRunning()) {
    const auto filter = constrainer.compile(detect_syntax(""), demands).make_filter();
    for (const TokenId token : tokens) {
      if (!filter->allows(token)) return state.SkipWithError("the reply was not allowed");
      filter->accept(token);
    }
  }
  state.counters["vocabulary"] = tokenizer.size();
  state.counters["per_token"] = {static_cast<double>(tokens.size()),
                                 benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

BENCHMARK_CAPTURE(constrained_reply, any_object, R"({"type": "object"})")->UseRealTime();
BENCHMARK_CAPTURE(constrained_reply, schema, report_schema(R"({"type": "string"})"))->UseRealTime();
BENCHMARK_CAPTURE(constrained_reply, short_strings, report_schema(R"({"type": "string", "maxLength": 160})"))
    ->UseRealTime();
BENCHMARK_CAPTURE(constrained_reply, counted_words,
                  report_schema(R"({"type": "string", "pattern": "^(\\S+\\s*){1,50}$"})"))
    ->UseRealTime();

}  // namespace
}  // namespace moraine
