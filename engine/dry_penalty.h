#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "engine/generation.h"

namespace moraine {

// The bytes that a token stands for.
using Spelling = std::function<std::string_view(TokenId)>;

// DRY ("don't repeat yourself"). If the last n tokens of `sequence` also came earlier, the token that followed them
// there loses multiplier * base^(n - allowed_length), once n reaches the allowed length. A repeat does not reach back
// over a breaker, and a token that holds a breaker loses nothing. Takes time linear in the window.
void apply_dry_penalty(std::span<float> logits, std::span<const TokenId> sequence, const Sampling::Dry& settings,
                       const Spelling& spelling);

}  // namespace moraine
