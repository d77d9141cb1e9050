#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "app/field_error.h"
#include "io/json.h"

namespace moraine::api {

// A place in a request's JSON, which must outlive it. A field that is null counts as absent. Reading one that is
// absent, or is not what is asked for, throws a FieldError with its path, what is there and what was expected.
class Field {
 public:
  explicit Field(const Json& root) : value_(&root) {}

  explicit operator bool() const { return !value_->is_null(); }
  const Json& json() const { return *value_; }
  const std::string& path() const { return path_; }

  // The members of an absent object are absent.
  Field operator[](std::string_view key) const;
  // This field, or `other` if it is absent: for fields with two names.
  Field operator|(const Field& other) const { return *this ? *this : other; }

  const Json::object_t& object() const;
  std::vector<Field> items(size_t most) const;
  std::vector<Field> items_or_none(size_t most) const { return *this ? items(most) : std::vector<Field>(); }
  const std::string& text() const;
  std::string text_or_empty() const { return *this ? text() : std::string(); }
  // Whether it is absent, or an empty string, array or object.
  bool is_blank() const { return value_->is_string() ? text().empty() : value_->empty(); }
  // Whether it is this string.
  bool is(std::string_view word) const { return value_->is_string() && text() == word; }
  bool boolean_or(bool fallback) const;
  double number(double lowest, double highest) const;
  // 5.0 counts as a whole number.
  int integer(int lowest, int highest) const;
  // A whole number of any size, where more than an int holds is as good as the most that it does.
  int count(int lowest) const;

  [[noreturn]] void expected(std::string_view what) const;
  // Throws "'PATH' PROBLEM".
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  Field(const Json& value, std::string path) : value_(&value), path_(std::move(path)) {}

  const Json* value_;
  std::string path_;
};

// `value` if it is a whole number, of any size.
std::optional<double> whole_number(const Json& value);

}  // namespace moraine::api
