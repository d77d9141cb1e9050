// From what a user calls a model to a holding, or else to what to write instead.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "hub/stored/inventory.h"

namespace moraine::hub {

// The holding that has this name, in any letter case and with or without hf: and :latest. Failing that, the one that
// is meant by ORG/REPO, by ORG/REPO:QUANT or by its path. Null if there is none; if there are several, an Error has
// the choices.
const Holding* find_holding(std::span<const Holding> holdings, std::string_view name);

// What Moraine takes for a name in the style of llama.cpp, Ollama or the hub's pages, as a clause for an error. Empty
// if `name` looks like a path.
std::string advice_for_name(std::string_view name);

}  // namespace moraine::hub
