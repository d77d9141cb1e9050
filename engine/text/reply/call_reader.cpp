#include "engine/text/reply/call_reader.h"

#include <algorithm>

#include "core/ascii.h"
#include "engine/text/reply/json_scanner.h"
#include "engine/text/reply/markers.h"
#include "io/json.h"

namespace moraine {
namespace {

// The value of a JSON string, or nothing if `json` is something else.
std::optional<std::string> json_unquoted(std::string_view json) {
  if (!ascii::trim(json).starts_with('"')) return std::nullopt;
  const Json value = Json::parse(json, nullptr, false);
  return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

using Status = CallReader::Status;
using namespace json_type;

constexpr size_t kLongestName = 1024;

Status more_unless(bool malformed) { return malformed ? Status::kMalformed : Status::kMore; }

// Reads JSON, and then the closing marker if there is one.
class JsonCallReader : public CallReader {
 public:
  Status feed(char byte) final {
    if (has_arguments()) return close_.feed(byte) ? Status::kDone : more_unless(close_.has_failed());
    if (scanner_.depth() == 0 && byte != '{') return more_unless(!is_space(byte));
    const bool was_in_string = scanner_.in_string();
    std::string json;
    if (!scanner_.feed(byte, json) || !take(json, was_in_string)) return Status::kMalformed;
    return has_arguments() && !has_close_ ? Status::kDone : Status::kMore;
  }

  bool has_arguments() const final { return scanner_.is_complete(); }

 protected:
  JsonCallReader(ReplyContext& context, std::string_view close)
      : context_(context), close_{close}, has_close_(!close.empty()) {}

  // Gets what the scanner made of each byte. False if the call is malformed.
  virtual bool take(std::string_view json, bool was_in_string) = 0;

  ReplyContext& context_;
  JsonScanner scanner_;

 private:
  MarkerChoice close_;
  bool has_close_;
};

class ArgumentsReader final : public JsonCallReader {
 public:
  ArgumentsReader(ReplyContext& context, std::string_view close) : JsonCallReader(context, close) {}

 private:
  bool take(std::string_view json, bool) override {
    context_.writer.arguments(json);
    return true;
  }
};

// {"name": ..., "arguments": ...}. The arguments stream if they are an object and follow the name. Models also put
// them first, leave them out, call them "parameters" or write them as a string.
class EnvelopeReader final : public JsonCallReader {
 public:
  // If `is_exact`, only the form that read_unannounced_call describes will do.
  EnvelopeReader(ReplyContext& context, bool is_exact)
      : JsonCallReader(context, context.syntax.call_close), is_exact_(is_exact) {}

 private:
  bool take(std::string_view json, bool was_in_string) override {
    const size_t depth = scanner_.depth();
    if (streams_ || (depth == 2 && json == "{" && named_ && is_arguments() && !sent_ && ascii::trim(part_).empty())) {
      context_.writer.arguments(json);
      sent_ = true;
      streams_ = depth > 1;
    } else if (was_in_string || depth > 1 || (depth == 1 && json != ":" && json != "," && json != "{")) {
      part_ += json;
    } else if (json == ":") {
      key_ = json_unquoted(std::exchange(part_, {})).value_or("");
      return !is_exact_ || is_expected_key();
    } else if (json == "," || depth == 0) {
      return end_member() && (depth > 0 || end_envelope());
    }
    return true;
  }

  bool is_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  bool is_expected_key() const {
    if (named_) return is_arguments() && !sent_ && arguments_.empty();
    return key_ == "name" || (key_ == "type" && members_ == 0);
  }

  bool is_expected_value(std::string_view json) const {
    if (is_arguments()) return true;
    const std::string text = json_unquoted(json).value_or("");
    return key_ == "name" ? context_.tools.has(text) : text == "function";
  }

  bool end_member() {
    const std::string value = std::exchange(part_, {});
    ++members_;
    if (is_exact_ && !is_expected_value(value)) return false;
    if (is_arguments()) arguments_ = json_unquoted(value).value_or(value);
    if (key_ != "name" || named_) return true;
    named_ = context_.begin_call(json_unquoted(value).value_or(""));
    return named_;
  }

  bool end_envelope() {
    if (sent_ || !named_) return named_;
    const std::string_view text = ascii::trim(arguments_);
    if (is_exact_ && text.empty()) return false;
    const std::optional<std::string> json = as_json(text.empty() || text == "null" ? "{}" : text);
    if (!json || !json->starts_with('{')) return false;
    context_.writer.arguments(*json);
    return true;
  }

  bool is_exact_;
  std::string key_, part_, arguments_;
  size_t members_ = 0;
  bool named_ = false, streams_ = false, sent_ = false;
};

// The JSON for an element's text. What fits none of `types` stays a string, for the tool to judge.
std::string typed_value(std::string_view text, JsonTypes types) {
  const std::string_view word = ascii::trim(text);
  // Templates that print values as Python does teach models these.
  const auto json = as_json(word == "True"    ? "true"
                            : word == "False" ? "false"
                            : word == "None"  ? "null"
                                              : word,
                            kDeepestArguments - 1);
  if (!json) return json_quoted(text);
  constexpr std::string_view kStarts = "ntf\"[{";
  constexpr std::array kTypes = {kNull, kBoolean, kBoolean, 0U, kArray, kObject};
  const size_t start = kStarts.find(json->front());
  const JsonTypes type = start == std::string_view::npos ? kNumber : kTypes[start];
  return (types & type) || !(types & kString) ? *json : json_quoted(text);
}

// Arguments as elements, each with a key and a value. A value ends only at a closing marker that the next element or
// the call's end follows, so a value may hold that marker.
class ElementsReader final : public CallReader {
 public:
  ElementsReader(ReplyContext& context, std::string tool)
      : context_(context), syntax_(context.syntax), tool_(std::move(tool)), value_end_{syntax_.value_close} {
    expect_element();
  }

  Status feed(char byte) override {
    switch (state_) {
      case State::kBetween:
        return read_between(byte);
      case State::kKey:
        return read_key(byte);
      case State::kValueOpen:
        if (const auto marker = next_.feed(byte)) return begin_value(*marker);
        return more_unless(next_.has_failed());
      default:
        read_value(byte);
        return Status::kMore;
    }
  }

  bool has_arguments() const override { return false; }

 private:
  enum class State { kBetween, kKey, kValueOpen, kValue };

  void expect_element() {
    state_ = State::kBetween;
    next_ = {syntax_.key_open, syntax_.call_close};
  }

  Status read_between(char byte) {
    after_value_ += byte;
    if (const auto marker = next_.feed(byte)) {
      if (has_value_) end_value();
      if (*marker == syntax_.call_close) {
        context_.writer.arguments(has_value_ ? "}" : "{}");
        return Status::kDone;
      }
      state_ = State::kKey;
      key_.clear();
    } else if (next_.has_failed()) {
      if (!has_value_) return Status::kMalformed;
      state_ = State::kValue;
      for (const char held : ascii::trim(syntax_.value_close)) add_to_value(held);
      for (const char held : std::exchange(after_value_, {})) feed(held);
    }
    return Status::kMore;
  }

  Status read_key(char byte) {
    key_ += byte;
    const std::string_view close = ascii::trim(syntax_.key_close);
    if (!key_.ends_with(close)) return more_unless(key_.size() > kLongestName);
    key_.resize(key_.size() - close.size());
    if (syntax_.value_open.empty()) return begin_value({});
    state_ = State::kValueOpen;
    next_ = {syntax_.value_open, syntax_.json_value_open};
    return Status::kMore;
  }

  Status begin_value(std::string_view marker) {
    types_ = syntax_.json_value_open.empty() ? context_.tools.of(tool_, key_)
             : marker == syntax_.value_open  ? kString
                                             : kAny & ~kString;
    context_.writer.arguments((has_value_ ? ", " : "{") + json_quoted(key_) + (types_ == kString ? ": \"" : ": "));
    has_value_ = at_value_start_ = true;
    holds_line_break_ = false;
    value_.clear();
    state_ = State::kValue;
    return Status::kMore;
  }

  void read_value(char byte) {
    if (!value_end_.feed(byte, [&](char passed) { add_to_value(passed); })) return;
    after_value_.clear();
    expect_element();
  }

  void add_to_value(char byte) {
    const bool may_be_padding = syntax_.pads_values && byte == '\n';
    if (std::exchange(at_value_start_, false) && may_be_padding) return;
    if (std::exchange(holds_line_break_, may_be_padding)) value_ += '\n';
    if (!may_be_padding) value_ += byte;
    if (types_ != kString) return;
    std::string json;
    for (const char certain : std::exchange(value_, {})) append_json_escaped(json, certain);
    context_.writer.arguments(json);
  }

  void end_value() { context_.writer.arguments(types_ == kString ? "\"" : typed_value(value_, types_)); }

  ReplyContext& context_;
  const ReplySyntax& syntax_;
  std::string tool_;
  State state_ = State::kBetween;
  MarkerChoice next_;
  MarkerSearch value_end_;
  std::string key_, value_, after_value_;
  JsonTypes types_ = kAny;
  bool has_value_ = false, at_value_start_ = false, holds_line_break_ = false;
};

// A name, perhaps an id, and then arguments of either kind.
class NamedCallReader final : public CallReader {
 public:
  explicit NamedCallReader(ReplyContext& context)
      : context_(context),
        syntax_(context.syntax),
        close_(ascii::trim(syntax_.name_close)),
        name_end_{close_, syntax_.id_open} {}

  Status feed(char byte) override {
    if (arguments_) return arguments_->feed(byte);
    if (!name_is_over_) {
      name_is_over_ = byte == '<' || close_.starts_with(byte) || (byte == '\n' && !name_.empty());
      if (!name_is_over_) {
        if (!name_.empty() || !is_space(byte)) name_ += byte;
        return more_unless(name_.size() > kLongestName);
      }
    }
    if (close_.empty()) return begin_arguments() ? feed(byte) : Status::kMalformed;
    if (in_id_ && !name_end_.has_begun() && !close_.starts_with(byte)) return more_unless(++id_size_ > kLongestName);
    const auto marker = name_end_.feed(byte);
    if (!marker) return more_unless(name_end_.has_failed());
    if (*marker == close_) return more_unless(!begin_arguments());
    in_id_ = true;
    name_end_ = {close_};
    return Status::kMore;
  }

  bool has_arguments() const override { return arguments_ && arguments_->has_arguments(); }

 private:
  bool begin_arguments() {
    std::string_view name = ascii::trim(name_);
    if (!syntax_.id_prefix.empty()) {
      if (name.starts_with(syntax_.id_prefix)) name.remove_prefix(syntax_.id_prefix.size());
      name = name.substr(0, name.rfind(':'));
    }
    if (syntax_.body == ReplySyntax::Body::kElements) {
      arguments_ = std::make_unique<ElementsReader>(context_, std::string(name));
    } else {
      arguments_ = std::make_unique<ArgumentsReader>(context_, syntax_.call_close);
    }
    return context_.begin_call(name);
  }

  ReplyContext& context_;
  const ReplySyntax& syntax_;
  std::string_view close_;
  std::string name_;
  bool name_is_over_ = false, in_id_ = false;
  size_t id_size_ = 0;
  MarkerChoice name_end_;
  std::unique_ptr<CallReader> arguments_;
};

}  // namespace

bool ReplyContext::begin_call(std::string_view name) {
  const auto in_name = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || ascii::is_digit(c) || c == '_' || c == '-' || c == '.' ||
           c == ':' || c == '/';
  };
  if (name.empty() || !(tools.has(name) || std::ranges::all_of(name, in_name))) return false;
  writer.begin_call(std::string(name));
  return true;
}

std::unique_ptr<CallReader> read_call(ReplyContext& context) {
  if (context.syntax.body == ReplySyntax::Body::kEnvelope)
    return std::make_unique<EnvelopeReader>(context, /*is_exact=*/false);
  return std::make_unique<NamedCallReader>(context);
}

std::unique_ptr<CallReader> read_unannounced_call(ReplyContext& context) {
  return std::make_unique<EnvelopeReader>(context, /*is_exact=*/true);
}

std::unique_ptr<CallReader> read_json_arguments(ReplyContext& context) {
  return std::make_unique<ArgumentsReader>(context, "");
}

}  // namespace moraine
