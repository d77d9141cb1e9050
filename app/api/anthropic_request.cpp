#include "app/api/anthropic_request.h"

#include "app/api/anthropic_tools.h"
#include "app/api/reading.h"
#include "app/api/request_fields.h"

namespace moraine::api {
namespace {

using chat::append_paragraph;
using chat::Message;
using chat::Role;

// Claude Code starts its system prompt with this line, which differs between requests and would defeat the cache.
std::string_view without_billing_line(std::string_view text) {
  if (!text.starts_with("x-anthropic-billing-header:")) return text;
  return text.substr(std::min(text.find_first_not_of("\r\n", text.find('\n')), text.size()));
}

std::string read_document(const Field& block) {
  const Field source = block["source"];
  const bool is_plain = source["type"].is("text");
  if (!is_plain && !source["type"].is("content")) source["type"].expected("'text' or 'content', as only text is read");
  std::string text = block["title"].text_or_empty();
  append_paragraph(text, block["context"].text_or_empty());
  append_paragraph(text, is_plain ? source["data"].text() : read_text(source["content"]));
  return text;
}

// A block that holds only text, in one form or another.
std::string read_text_block(const Field& block) {
  const Field type = block["type"];
  if (type.is("text")) return block["text"].text();
  if (type.is("tool_reference")) return fmt::format("The tool {} is available.", block["tool_name"].text());
  if (type.is("document")) return read_document(block);
  if (type.is("search_result")) {
    return fmt::format("{} ({})\n{}", block["title"].text(), block["source"].text(), read_text(block["content"]));
  }
  type.expected("text, as no other input is supported");
}

std::string read_blocks(const Field& field, bool is_system) {
  const auto clean = [&](std::string_view text) { return is_system ? without_billing_line(text) : text; };
  if (field.json().is_string()) return std::string(clean(field.text()));
  if (field && !field.json().is_array()) field.expected("a string or an array of blocks");
  std::string text;
  for (const Field& block : field.items_or_none(kMostItems)) append_paragraph(text, clean(read_text_block(block)));
  return text;
}

Message read_result(const Field& block) {
  Message result{
      .role = Role::kTool, .content = read_blocks(block["content"], false), .call_id = block["tool_use_id"].text()};
  if (block["is_error"].boolean_or(false)) result.content.insert(0, "Error: ");
  return result;
}

// Results become messages of their own, before whatever else the user says.
void read_user_blocks(const Field& content, std::vector<Message>& messages) {
  Message user{Role::kUser};
  const size_t before = messages.size();
  for (const Field& block : content.items(kMostItems)) {
    if (block["type"].is("tool_result")) {
      messages.push_back(read_result(block));
    } else {
      append_paragraph(user.content, read_text_block(block));
    }
  }
  if (!user.content.empty() || messages.size() == before) messages.push_back(std::move(user));
}

// What Anthropic's own servers did for an earlier reply means nothing to this model.
bool is_hosted(const std::string& type) {
  return type == "redacted_thinking" || type.ends_with("_tool_use") || type.ends_with("_tool_result");
}

// Texts are joined as they are, since a reply's blocks are cut from one text.
Message read_assistant_blocks(const Field& content) {
  Message message{Role::kAssistant};
  for (const Field& block : content.items(kMostItems)) {
    const std::string& type = block["type"].text();
    if (type == "thinking") {
      message.reasoning += block["thinking"].text();
    } else if (type == "tool_use") {
      message.calls.push_back({block["id"].text(), block["name"].text(), read_arguments(block["input"])});
    } else if (!is_hosted(type)) {
      message.content += read_text_block(block);
    }
  }
  return message;
}

void read_message(const Field& field, std::vector<Message>& messages) {
  const Role role = read_role(field["role"]);
  const Field content = field["content"];
  if (role == Role::kTool) field["role"].expected("'user', 'assistant' or 'system'");
  if (!content) content.expected("a string or an array of blocks");
  if (role == Role::kSystem || !content.json().is_array()) {
    messages.push_back({role, read_blocks(content, role == Role::kSystem)});
  } else if (role == Role::kUser) {
    read_user_blocks(content, messages);
  } else {
    messages.push_back(read_assistant_blocks(content));
  }
}

chat::Conversation read_conversation(const Field& body) {
  chat::Conversation conversation;
  std::vector<Message>& messages = conversation.messages;
  if (std::string system = read_blocks(body["system"], true); !system.empty()) {
    messages.push_back({Role::kSystem, std::move(system)});
  }
  const std::vector<Field> given = body["messages"].items(kMostItems);
  if (given.empty()) body["messages"].expected("at least one message");
  for (const Field& message : given) read_message(message, messages);
  if (const Message& last = messages.back(); last.role == Role::kAssistant && last.calls.empty()) {
    conversation.continues = !last.content.empty();
    if (!conversation.continues) messages.pop_back();
  }

  conversation.tools = read_anthropic_tools(body["tools"]);
  read_template_settings(body, conversation);
  read_effort(body["output_config"]["effort"], conversation.thinking);
  if (const Field thinking = body["thinking"]) conversation.thinking.on = thinking["type"].text() != "disabled";
  return conversation;
}

chat::ToolChoice read_tool_choice(const Field& field) {
  using Mode = chat::ToolChoice::Mode;
  chat::ToolChoice choice{.parallel = !field["disable_parallel_tool_use"].boolean_or(false)};
  const Field type = field["type"];
  if (!field || type.is("auto")) return choice;
  if (!type.is("none") && !type.is("any") && !type.is("tool")) type.expected("'auto', 'none', 'any' or 'tool'");
  choice.mode = type.is("none") ? Mode::kNone : Mode::kRequired;
  if (type.is("tool")) choice.name = field["name"].text();
  return choice;
}

}  // namespace

chat::Request read_anthropic_request(const Json& json, const Vocabulary& vocabulary, bool counts_only) {
  const Field body(json);
  chat::Options options = read_options(body, kMessages, vocabulary);
  if (!counts_only && !options.generation.max_tokens) body["max_tokens"].expected("a whole number");
  if (const Field format = body["output_config"]["format"] | body["output_format"]) {
    if (!format["type"].is("json_schema")) format["type"].expected("'json_schema'");
    options.format = read_schema(format["schema"], true);
  }
  return {std::move(options), read_conversation(body), read_tool_choice(body["tool_choice"])};
}

}  // namespace moraine::api
