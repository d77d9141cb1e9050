#include "engine/text/reply/tools.h"

#include "io/json.h"

namespace moraine {
namespace {

using namespace json_type;

// Follows references and combinators, for a bounded time: past that, anything is allowed.
class TypeFinder {
 public:
  const Json* target(const Json& root, const Json& schema) {
    const Json* ref = member(schema, "$ref");
    if (!ref || !ref->is_string() || work_ > kMostWork) return nullptr;
    return resolve_ref(root, ref->get_ref<const std::string&>(), work_);
  }

  JsonTypes allowed(const Json& root, const Json& schema, int depth = 0) {
    work_ += 1 + schema.size();
    if (depth > kDeepest || work_ > kMostWork) return kAny;
    JsonTypes types = kAny;
    if (const Json* type = member(schema, "type")) types &= named_types(*type).value_or(kAny);
    if (const Json* nullable = member(schema, "nullable"); nullable && *nullable == true) types |= kNull;
    if (const Json* value = member(schema, "const")) types &= type_of(*value);
    if (const Json* other = target(root, schema)) types &= allowed(root, *other, depth + 1);
    for (const std::string_view keyword : {"enum", "anyOf", "oneOf", "allOf"}) {
      const Json* list = member(schema, keyword);
      if (!list || !list->is_array()) continue;
      work_ += list->size();
      JsonTypes some = 0, all = kAny;
      for (const Json& item : *list) {
        const JsonTypes own = keyword == "enum" ? type_of(item) : allowed(root, item, depth + 1);
        some |= own;
        all &= own;
      }
      types &= keyword == "allOf" ? all : some;
    }
    return types;
  }

 private:
  static constexpr int kDeepest = 8;
  static constexpr size_t kMostWork = 2'000'000;
  size_t work_ = 0;
};

}  // namespace

std::vector<Tool> read_tools(const Json* tools) {
  std::vector<Tool> result;
  if (!tools || !tools->is_array()) return result;
  for (const Json& entry : *tools) {
    const Json* inner = member(entry, "function");
    const Json& function = inner ? *inner : entry;
    const Json* name = member(function, "name");
    if (!name || !name->is_string()) continue;
    const Json* parameters = member(function, "parameters");
    const Json* strict = member(function, "strict");
    result.push_back({.name = name->get_ref<const std::string&>(),
                      .description = member(function, "description"),
                      .parameters = parameters && !parameters->is_null() ? parameters : nullptr,
                      .strict = strict && *strict == true});
  }
  return result;
}

ToolTypes::ToolTypes(const std::vector<Tool>& tools) {
  TypeFinder finder;
  for (const Tool& tool : tools) {
    const auto [entry, is_new] = tools_.try_emplace(std::string(tool.name));
    if (!is_new || !tool.parameters) continue;
    const Json& root = *tool.parameters;
    const Json* target = finder.target(root, root);
    const Json& schema = target ? *target : root;
    if (const Json* others = member(schema, "additionalProperties")) {
      entry->second.others = finder.allowed(root, *others);
    }
    const Json* properties = member(schema, "properties");
    if (!properties || !properties->is_object()) continue;
    for (const auto& [key, property] : properties->get_ref<const Json::object_t&>()) {
      entry->second.listed[key] = finder.allowed(root, property);
    }
  }
}

JsonTypes ToolTypes::of(std::string_view tool, std::string_view parameter) const {
  const auto found = tools_.find(tool);
  if (found == tools_.end()) return kAny;
  const auto listed = found->second.listed.find(parameter);
  return listed == found->second.listed.end() ? found->second.others : listed->second;
}

}  // namespace moraine
