#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/portable.h"

namespace moraine::api {

// What reading a request needs to know of the model's tokens.
struct Vocabulary {
  int size = 0;
  std::function<std::vector<TokenId>(std::string_view)> encode;  // as plain text, with no BOS
};

}  // namespace moraine::api
