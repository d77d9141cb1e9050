#include "experts/vram/slot_loans.h"

#include <queue>

#include "core/check.h"

namespace moraine {
namespace {

// The last quarter of the layers lag behind the others by this share of their slots. A prompt borrows those layers
// whole, to stream experts through, for as long as they have made no loan. See ExpertCache::lend().
constexpr double kLag = 0.25;

int64_t loans_of(std::span<const ExpertLayer> layers, std::span<const int> slots, std::span<const int> kept,
                 uint64_t block_bytes, size_t layer) {
  const int spare = slots[layer] - (kept.empty() ? 0 : kept[layer]);
  if (spare <= 0) return 0;
  const uint64_t bytes = spare * layers[layer].expert_bytes();
  return static_cast<int64_t>((bytes - std::min(bytes, SlotLoan::kAlignment)) / block_bytes);
}

}  // namespace

int64_t count_loans(std::span<const ExpertLayer> layers, std::span<const int> slots, std::span<const int> kept,
                    uint64_t block_bytes) {
  int64_t count = 0;
  for (size_t layer = 0; layer < layers.size(); ++layer) count += loans_of(layers, slots, kept, block_bytes, layer);
  return count;
}

std::vector<SlotLoan> order_loans(std::span<const ExpertLayer> layers, std::span<const int> slots,
                                  std::span<const int> kept, uint64_t block_bytes, int count) {
  using Offer = std::tuple<double, int, int>;  // how far it thins its layer, the layer, and its number
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  const auto offer = [&](int layer, int number) {
    const int64_t most = loans_of(layers, slots, kept, block_bytes, layer);
    if (number > most) return;
    const bool lags = 4 * layer >= 3 * std::ssize(layers) && slots[layer] < layers[layer].shape.count;
    offers.emplace(number / static_cast<double>(most) + (lags ? kLag : 0), layer, number);
  };
  for (int layer = 0; layer < std::ssize(layers) && count > 0; ++layer) offer(layer, 1);

  std::vector<SlotLoan> loans;
  while (std::ssize(loans) < count) {
    MORAINE_CHECK(!offers.empty(), "the expert cache can lend {} KV blocks, not {}", loans.size(), count);
    const auto [share, layer, number] = offers.top();
    offers.pop();
    const uint64_t bytes = number * block_bytes + SlotLoan::kAlignment;
    loans.push_back({layer, number, static_cast<int>(ceil_div(bytes, layers[layer].expert_bytes()))});
    offer(layer, number + 1);
  }
  return loans;
}

}  // namespace moraine
