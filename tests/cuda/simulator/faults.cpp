#include "tests/cuda/simulator/faults.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace simt {

std::optional<std::string> fault(std::string_view name) {
  const char* list = std::getenv("MORAINE_SIMULATED_FAULT");
  if (list == nullptr || std::string_view(list).find(name) == std::string_view::npos) return std::nullopt;
  std::istringstream items(list);
  for (std::string item; std::getline(items, item, ',');) {
    if (item == name) return "";
    if (item.starts_with(name) && item[name.size()] == '=') return item.substr(name.size() + 1);
  }
  return std::nullopt;
}

uint64_t fault_number(std::string_view name, uint64_t otherwise) {
  const std::optional<std::string> value = fault(name);
  return value ? std::stoull(*value) : otherwise;
}

bool is_triggered(std::string_view name, std::string_view word) {
  const std::optional<std::string> path = fault(name);
  std::string found;
  return path && std::ifstream(*path) >> found && found == word && std::remove(path->c_str()) == 0;
}

}  // namespace simt
