#include "io/config/toml_file.h"

#include <algorithm>
#include <numeric>

#include "core/ascii.h"
#include "core/error.h"
#include "core/units.h"
#include "io/file/file.h"

namespace moraine {
toml::table parse_toml_file(const std::filesystem::path& file) {
  constexpr size_t kLongestFile = 64 * kKiB;
  const std::string text = read_text(file, kLongestFile);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const size_t number = error.source().begin.line;
    const std::vector<std::string_view> lines = ascii::split(text, '\n');
    const std::string_view line = number - 1 < lines.size() ? lines[number - 1] : "";
    const size_t equals = line.find('=');
    const std::string_view value = equals == std::string_view::npos ? "" : ascii::trim(line.substr(equals + 1));
    const bool unquoted = !value.empty() && value.find_first_of("\"'") == std::string_view::npos;
    bad_input("{} line {}: invalid TOML at {}: {}{}", quote(file.native()), number,
              quote(ascii::trim(line.substr(0, equals))), quote(error.description()),
              unquoted ? R"(; sizes and other text go in straight quotes, as in "8GiB")" : "");
  }
}

std::string as_amount(const toml::node& value) {
  return value.is_integer() ? std::to_string(value.as_integer()->get()) : value.value_or(std::string());
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c != b[j - 1])}));
    }
  }
  return row.back();
}

}  // namespace moraine
