#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/json_schema.h"

// What the parser and the constraints read from a request's tools.
namespace moraine {

struct Tool {
  std::string_view name;
  const nlohmann::ordered_json* description = nullptr;
  const nlohmann::ordered_json* parameters = nullptr;
  bool strict = false;
};

// Views into `tools`, which may be null. An entry with no name is left out.
std::vector<Tool> read_tools(const nlohmann::ordered_json* tools);

// The types that each tool's parameters may have. It errs on the wide side.
class ToolTypes {
 public:
  explicit ToolTypes(const std::vector<Tool>& tools);

  bool empty() const { return tools_.empty(); }
  bool has(std::string_view tool) const { return tools_.contains(tool); }
  JsonTypes of(std::string_view tool, std::string_view parameter) const;

 private:
  struct Parameters {
    std::map<std::string, JsonTypes, std::less<>> listed;
    JsonTypes others = json_type::kAny;
  };

  std::map<std::string, Parameters, std::less<>> tools_;
};

}  // namespace moraine
