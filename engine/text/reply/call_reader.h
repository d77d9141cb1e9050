#pragma once

#include <memory>

#include "engine/text/reply/reply_writer.h"
#include "engine/text/reply/syntax_table.h"
#include "engine/text/reply/tools.h"

namespace moraine {

// What every reader of one reply shares.
struct ReplyContext {
  const ReplySyntax& syntax;
  ToolTypes tools;
  ReplyWriter writer;

  // Begins a call in the writer's draft, unless `name` is no tool's and does not look like a name.
  bool begin_call(std::string_view name);
};

// Reads one call, from just after its opening marker to the end of its closing one, into the writer's draft. The
// caller ends the call.
class CallReader {
 public:
  enum class Status { kMore, kDone, kMalformed };

  virtual ~CallReader() = default;
  virtual Status feed(char byte) = 0;
  // Whether only closing markup is still to come.
  virtual bool has_arguments() const = 0;
};

std::unique_ptr<CallReader> read_call(ReplyContext& context);

// For a JSON object that no marker announced, and so may be mere content. It is a call only if it is exactly
// {"name": TOOL, "parameters": {...}} for one of the tools, with "arguments" as another name for the second key, and
// with or without a leading "type": "function".
std::unique_ptr<CallReader> read_unannounced_call(ReplyContext& context);

// For a call that has been begun: reads its arguments, a JSON object, and nothing after them.
std::unique_ptr<CallReader> read_json_arguments(ReplyContext& context);

}  // namespace moraine
