#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace moraine::cli {

using TableRow = std::vector<std::string>;

// A line for each row, with each column as wide as its widest cell. All rows have as many cells as the first.
inline std::string as_columns(const std::vector<TableRow>& rows) {
  constexpr size_t kGap = 3;
  std::vector<size_t> widths(rows.empty() ? 0 : rows.front().size());
  for (const TableRow& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const TableRow& row : rows) {
    for (size_t i = 0; i + 1 < widths.size(); ++i) text.append(row[i]).append(widths[i] + kGap - row[i].size(), ' ');
    text.append(row.back()).append("\n");
  }
  return text;
}

}  // namespace moraine::cli
