#include "app/api/anthropic_tools.h"

#include <algorithm>
#include <array>

#include "app/api/reading.h"

namespace moraine::api {
namespace {

struct DefinedTool {
  std::string_view type_prefix;  // a date follows it
  std::string_view description;
  std::string_view schema;
};

constexpr auto kDefinedTools = std::to_array<DefinedTool>({
    {"bash_", "Runs a command in a bash session that keeps its state between calls.", R"({
        "type": "object",
        "properties": {
          "command": {"type": "string"},
          "restart": {"type": "boolean", "description": "Starts a new session, in place of a command."}}})"},
    {"text_editor_", "Views, creates and edits text files.", R"({
        "type": "object",
        "properties": {
          "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
          "path": {"type": "string", "description": "A file, or for view also a folder."},
          "view_range": {"type": "array", "items": {"type": "integer"}, "description": "For view: the first and last line, from 1."},
          "file_text": {"type": "string", "description": "For create."},
          "old_str": {"type": "string", "description": "For str_replace: text that occurs exactly once."},
          "new_str": {"type": "string", "description": "For str_replace."},
          "insert_line": {"type": "integer", "description": "For insert: the line to insert after; 0 is the start."},
          "insert_text": {"type": "string", "description": "For insert."}},
        "required": ["command", "path"]})"},
    {"memory_", "Keeps notes between conversations, as files in the folder /memories. View it before you start a task.",
     R"({
        "type": "object",
        "properties": {
          "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", "delete", "rename"]},
          "path": {"type": "string", "description": "For every command but rename."},
          "view_range": {"type": "array", "items": {"type": "integer"}, "description": "For view: the first and last line, from 1."},
          "file_text": {"type": "string", "description": "For create."},
          "old_str": {"type": "string", "description": "For str_replace: text that occurs exactly once."},
          "new_str": {"type": "string", "description": "For str_replace."},
          "insert_line": {"type": "integer", "description": "For insert: the line to insert after; 0 is the start."},
          "insert_text": {"type": "string", "description": "For insert."},
          "old_path": {"type": "string", "description": "For rename."},
          "new_path": {"type": "string", "description": "For rename."}},
        "required": ["command"]})"},
});

// Null for a hosted tool.
Json read_tool(const Field& tool) {
  if (!tool["type"] || tool["input_schema"]) return make_tool(tool, tool["input_schema"]);
  const std::string& type = tool["type"].text();
  if (type.starts_with("computer_") || type.starts_with("browser_")) {
    tool["type"].expected("a tool whose results are text, as screenshots cannot be read");
  }
  const auto* defined =
      std::ranges::find_if(kDefinedTools, [&](const DefinedTool& each) { return type.starts_with(each.type_prefix); });
  if (defined == kDefinedTools.end()) return {};
  const Json schema = Json::parse(defined->schema);
  Json definition = make_tool(tool, Field(schema));
  definition["function"]["description"] = defined->description;
  return definition;
}

void add_examples(const Field& examples, Json& function) {
  for (const Field& example : examples.items_or_none(kMostItems)) {
    Json& description = function["description"];
    if (description.is_null()) description = "";
    chat::append_paragraph(description.get_ref<std::string&>(), "Example input: " + to_text(example.json()));
  }
}

}  // namespace

Json read_anthropic_tools(const Field& field) {
  Json tools = Json::array();
  for (const Field& tool : field.items_or_none(kMostItems)) {
    Json definition = read_tool(tool);
    if (definition.is_null()) continue;
    add_examples(tool["input_examples"], definition["function"]);
    tools.push_back(std::move(definition));
  }
  return tools;
}

}  // namespace moraine::api
