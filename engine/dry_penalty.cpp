#include "engine/dry_penalty.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace moraine {
namespace {

// Longer repeats count as this long, which bounds the search for breakers.
constexpr size_t kLongestRepeat = 1024;
// Rules a token out, and leaves its logit finite in case a constraint allows no other.
constexpr double kLargestPenalty = 1e4;

// Element d is how many of the last tokens also came d tokens earlier: the Z-function of the reversed window.
std::vector<size_t> repeat_lengths(std::span<const TokenId> window) {
  const auto from_end = [&](size_t distance) { return window[window.size() - 1 - distance]; };
  std::vector<size_t> lengths(window.size());
  size_t leader = 0;  // the distance whose repeat reaches furthest back
  for (size_t distance = 1; distance < window.size(); ++distance) {
    const size_t reach = leader + lengths[leader];
    size_t length = distance < reach ? std::min(reach - distance, lengths[distance - leader]) : 0;
    while (distance + length < window.size() && from_end(length) == from_end(distance + length)) ++length;
    lengths[distance] = length;
    if (distance + length > reach) leader = distance;
  }
  return lengths;
}

// How many of the last `tokens` come wholly after the last breaker, which may be spread over several.
size_t count_unbroken(std::span<const TokenId> tokens, std::span<const std::string> breakers,
                      const Spelling& spelling) {
  std::string text;
  std::vector<size_t> starts;
  for (const TokenId token : tokens) {
    starts.push_back(text.size());
    text += spelling(token);
  }
  size_t end = 0;
  for (const std::string& breaker : breakers) {
    if (const size_t at = text.rfind(breaker); at != std::string::npos) end = std::max(end, at + breaker.size());
  }
  return starts.end() - std::ranges::lower_bound(starts, end);
}

std::span<const TokenId> last(std::span<const TokenId> tokens, size_t most) {
  return tokens.last(std::min(most, tokens.size()));
}

}  // namespace

void apply_dry_penalty(std::span<float> logits, std::span<const TokenId> sequence, const Sampling::Dry& settings,
                       const Spelling& spelling) {
  if (settings.multiplier == 0) return;
  const std::span<const TokenId> window = settings.window < 0 ? sequence : last(sequence, settings.window);
  const size_t unbroken = count_unbroken(last(window, kLongestRepeat), settings.breakers, spelling);
  const std::vector<size_t> lengths = repeat_lengths(window);

  std::unordered_map<TokenId, int> longest;  // of the repeats that each token would extend
  for (size_t distance = 1; distance < window.size(); ++distance) {
    const auto length = static_cast<int>(std::min(lengths[distance], unbroken));
    if (length < settings.allowed_length) continue;
    int& known = longest[window[window.size() - distance]];
    known = std::max(known, length);
  }
  for (const auto& [token, length] : longest) {
    const std::string_view piece = spelling(token);
    const auto is_in_piece = [&](const std::string& breaker) { return piece.find(breaker) != std::string_view::npos; };
    if (std::ranges::any_of(settings.breakers, is_in_piece)) continue;
    const double penalty = settings.multiplier * std::pow(double{settings.base}, length - settings.allowed_length);
    logits[token] -= static_cast<float>(std::min(penalty, kLargestPenalty));
  }
}

}  // namespace moraine
