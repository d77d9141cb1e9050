#include "experts/vram/expert_cache.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/clock.h"
#include "core/log.h"
#include "experts/vram/hot_set.h"

namespace moraine {
namespace {

constexpr auto kSaveInterval = std::chrono::minutes(5);

size_t count_experts(std::span<const ExpertLayer> layers) {
  size_t count = 0;
  for (const ExpertLayer& layer : layers) count += layer.shape.count;
  return count;
}

CachePolicy make_policy(std::span<const ExpertLayer> layers, const std::vector<ExpertCache::Gpu>& gpus,
                        int experts_per_token, const std::filesystem::path& hot_set, std::span<const int> fixed) {
  std::vector<CachePolicy::Layer> sizes;
  for (size_t l = 0; l < layers.size(); ++l) {
    sizes.push_back({layers[l].shape.count, 0, layers[l].expert_bytes(), fixed.empty() ? 0 : fixed[l]});
    for (const ExpertCache::Gpu& gpu : gpus) sizes[l].slots += gpu.slots[l];
  }
  return {sizes, experts_per_token, read_hot_set(hot_set, sizes)};
}

}  // namespace

uint64_t ExpertCache::home_bytes(std::span<const ExpertLayer> layers) {
  return sizeof(int32_t) * (count_experts(layers) + Routes::kMaxExperts);
}

ExpertCache::ExpertCache(std::span<const ExpertLayer> layers, const std::vector<Gpu>& gpus, int experts_per_token,
                         std::filesystem::path hot_set, std::vector<int> fixed)
    : layers_(layers),
      hot_set_(std::move(hot_set)),
      fixed_(std::move(fixed)),
      policy_(make_policy(layers, gpus, experts_per_token, hot_set_, fixed_)),
      host_memory_(gpus.front().backend->allocate_mapped(home_bytes(layers))),
      device_memory_(gpus.front().backend->allocate(home_bytes(layers))),
      homes_(reinterpret_cast<int32_t*>(host_memory_.get())),
      numbers_(homes_ + count_experts(layers)),
      device_homes_(reinterpret_cast<int32_t*>(device_memory_.get())),
      lent_slots_(layers.size()) {
  std::fill(homes_, numbers_, ExpertDispatch::kHost);
  std::iota(numbers_, numbers_ + Routes::kMaxExperts, 0);
  for (int l = 0, first = 0; l < std::ssize(layers); first += layers[l++].shape.count) {
    first_expert_.push_back(first);
    where_.emplace_back(layers[l].shape.count);
    adapts_ |= !policy_.occupants(l).empty() && policy_.occupants(l).size() < where_[l].size();
  }
  for (const auto& [backend, counts] : gpus) {
    gpus_.push_back({backend, counts, GpuSlots(layers, counts, *backend)});
  }
}

ExpertCache::~ExpertCache() {
  finish_moves();
  remember();
}

OmittedExperts ExpertCache::fixed_experts() const {
  OmittedExperts experts;
  for (int l = 0; l < std::ssize(fixed_); ++l) {
    const std::span<const int> own = policy_.occupants(l).first(fixed_[l]);
    std::ranges::sort(experts.emplace_back(own.begin(), own.end()));
  }
  return experts;
}

void ExpertCache::fill(HostStore* store) {
  for (int index = 0; index < std::ssize(gpus_); ++index) {
    Holder& gpu = gpus_[index];
    if (store != nullptr) gpu.sender.emplace(layers_, *store, *gpu.backend);
    fill(gpu, index, store != nullptr && is_copy(store->mode()) && fixed_.empty());
  }
}

void ExpertCache::fill(Holder& gpu, int index, bool from_store) {
  std::vector<std::span<const int>> occupants;
  for (int l = 0; l < std::ssize(layers_); ++l) {
    int first = 0;
    for (int earlier = 0; earlier < index; ++earlier) first += gpus_[earlier].counts[l];
    occupants.push_back(policy_.occupants(l).subspan(first, gpu.counts[l]));
    for (int slot = 0; slot < gpu.counts[l]; ++slot) set_home(l, occupants[l][slot], {index, slot});
    if (from_store) gpu.sender->send(l, occupants[l], gpu.slots.slots(l), 0);
  }
  if (!from_store) gpu.slots.load(occupants);
  gpu.backend->side().synchronize();
}

ExpertCache::Home ExpertCache::locate(int layer, int slot) const {
  int gpu = 0;
  while (slot >= gpus_[gpu].counts[layer]) slot -= gpus_[gpu++].counts[layer];
  return {gpu, slot};
}

// See ExpertDispatch::homes.
int32_t ExpertCache::table_entry(Home home) {
  if (home.gpu < 0) return ExpertDispatch::kHost;
  return home.gpu == 0 ? home.slot : ExpertDispatch::kElsewhere;
}

void ExpertCache::set_home(int layer, int expert, Home home) {
  where_[layer][expert] = home;
  homes_[first_expert_[layer] + expert] = table_entry(home);
  stale_ = true;
  is_addressed_ = false;
}

void ExpertCache::begin_step(std::optional<uint64_t> budget) {
  const auto idle = [](const Holder& gpu) { return gpu.backend->side().idle(); };
  if (budget && !moves_.empty() && !std::ranges::all_of(gpus_, idle)) return;
  finish_moves();
  if (budget && adapts_) {
    if (!unsaved_since_) unsaved_since_ = Clock::now();
    moves_ = policy_.choose(*budget);
    state_ = Moves::kChosen;
    for (const CachePolicy::Move& move : moves_) {
      if (move.evicted != CachePolicy::kEmpty) set_home(move.layer, move.evicted, {});
    }
  }
  if (!stale_) return;
  Backend& first = *gpus_.front().backend;
  first.upload(device_homes_, homes_, sizeof(int32_t) * (numbers_ - homes_));
  if (!moves_.empty()) first.side().follow();  // Else the table's upload could land later, and undo a newcomer's home.
}

// A layer whose experts are all there has no way to the host's, and fixed experts have no copy to come back from.
std::span<std::byte> ExpertCache::lend(uint64_t least, uint64_t wanted, uint64_t most) {
  MORAINE_CHECK(moves_.empty(), "slots are lent while {} experts are on their way", moves_.size());
  Holder& gpu = gpus_.front();
  auto first = static_cast<int>(layers_.size());
  uint64_t bytes = 0;
  for (; first > 0 && fixed_.empty() && bytes < wanted; --first) {
    const ExpertLayer& layer = layers_[first - 1];
    const uint64_t more = gpu.counts[first - 1] * layer.expert_bytes();
    if (bytes + more > most || gpu.counts[first - 1] == layer.shape.count || lent_slots_[first - 1] > 0) break;
    bytes += more;
  }
  if (bytes < least || bytes == 0) return {};
  gpu.backend->synchronize();  // An upload of the table may still be reading it.
  for (int l = first; l < std::ssize(layers_); ++l) {
    for (int slot = 0; slot < gpu.counts[l]; ++slot) {
      const int expert = policy_.occupants(l)[slot];
      if (expert == CachePolicy::kEmpty) continue;
      set_home(l, expert, {});
      moves_.push_back({l, expert, slot, CachePolicy::kEmpty});
    }
  }
  state_ = Moves::kChosen;
  gpu.backend->upload(device_homes_, homes_, sizeof(int32_t) * (numbers_ - homes_));
  return {gpu.slots.slots(first).starts[0], bytes};
}

std::vector<std::byte*> ExpertCache::offer_loans(int count, uint64_t block_bytes) {
  const Holder& gpu = gpus_.front();
  loans_ = order_loans(layers_, gpu.counts, fixed_, block_bytes, count);
  adapts_ |= count > 0;
  std::vector<std::byte*> blocks;
  blocks.reserve(loans_.size());
  for (const SlotLoan& loan : loans_) {
    std::byte* end = gpu.slots.slots(loan.layer).matrix(gpu.counts[loan.layer], 0);
    blocks.push_back(end - reinterpret_cast<uintptr_t>(end) % SlotLoan::kAlignment - loan.number * block_bytes);
  }
  return blocks;
}

void ExpertCache::set_loans(int count) {
  MORAINE_CHECK(count <= std::ssize(loans_), "the KV cache borrows {} blocks of {}", count, loans_.size());
  if (count == loans_out_) return;
  finish_moves();  // An upload may be on its way to a slot that is about to be lent.
  for (; loans_out_ < count; ++loans_out_) set_lent_slots(loans_[loans_out_].layer, loans_[loans_out_].slots);
  if (count == loans_out_) return;

  std::vector<int> lent(layers_.size());
  for (const SlotLoan& loan : std::span(loans_).first(count)) lent[loan.layer] = loan.slots;
  for (int layer = 0; layer < std::ssize(layers_); ++layer) set_lent_slots(layer, lent[layer]);
  loans_out_ = count;
  stale_ = true;  // So the next uploads follow the main queue, which may still be wiping a private block.
}

void ExpertCache::set_lent_slots(int layer, int count) {
  const int slots = gpus_.front().counts[layer];
  int& lent = lent_slots_[layer];
  for (; lent < count; ++lent) {
    if (const int expert = policy_.lend(layer, slots - 1 - lent); expert >= 0) set_home(layer, expert, {});
  }
  for (; lent > count; --lent) policy_.take_back(layer, slots - lent);
}

bool ExpertCache::is_whole() {
  if (is_addressed_) return true;
  if (loans_out_ > 0 || std::any_of(homes_, numbers_, [](int32_t home) { return home < 0; })) return false;
  for (int l = 0; l < std::ssize(layers_); ++l) gpus_.front().slots.address_by_expert(l, policy_.occupants(l));
  return is_addressed_ = true;
}

uint64_t ExpertCache::bytes_to_send() const {
  uint64_t bytes = 0;
  for (const CachePolicy::Move& move : moves_) {
    if (state_ == Moves::kChosen && locate(move.layer, move.slot).gpu == 0) bytes += layers_[move.layer].expert_bytes();
  }
  return bytes;
}

int ExpertCache::send() {
  if (unsaved_since_ && Clock::now() - *unsaved_since_ > kSaveInterval) remember();
  if (state_ != Moves::kChosen) return 0;
  state_ = Moves::kSending;
  for (const auto& [layer, expert, slot, evicted] : moves_) {
    MORAINE_CHECK(evicted == CachePolicy::kEmpty || where_[layer][evicted].gpu < 0,
                  "expert {} of layer {} is overwritten while a step may read it", evicted, layer);
    const Home home = locate(layer, slot);
    Holder& gpu = gpus_[home.gpu];
    gpu.sender->send(layer, {&expert, 1}, gpu.slots.slots(layer), home.slot);
    if (home.gpu != 0) continue;
    gpu.backend->side().upload(device_homes_ + first_expert_[layer] + expert, numbers_ + home.slot, sizeof(int32_t));
  }
  state_ = Moves::kSent;
  return static_cast<int>(moves_.size());
}

// A queue reports a failure only once, and a step that streams shares this one. So what failed the step may have been
// one of these uploads.
void ExpertCache::end_step(bool succeeded) {
  if (!succeeded) {
    state_ = Moves::kSending;
    finish_moves();
  }
  stale_ = !succeeded;
}

// Waits for the uploads, and gives the newcomers their homes. If any upload failed or was never issued, none is
// trusted.
void ExpertCache::finish_moves() {
  if (moves_.empty()) return;
  bool arrived = state_ == Moves::kSent;
  for (Holder& gpu : gpus_) {
    try {
      gpu.backend->side().synchronize();
    } catch (const std::exception& error) {
      log::warning("experts did not reach their cache, and stay on the host: {}", error.what());
      arrived = false;
    }
  }
  for (const CachePolicy::Move& move : moves_) {
    set_home(move.layer, move.expert, arrived ? locate(move.layer, move.slot) : Home{});
    if (!arrived) policy_.abandon(move);
  }
  moves_.clear();
}

void ExpertCache::remember() {
  if (!unsaved_since_ || hot_set_.empty()) return;
  unsaved_since_.reset();
  if (write_hot_set(hot_set_, policy_.popularity())) return;
  log::warning("cannot write {}, so the next start will not know which experts are popular", hot_set_.native());
  hot_set_.clear();
}

void ExpertCache::check_invariants() const {
  policy_.check_invariants();
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    std::vector<Home> expected(where_[layer].size());
    const std::span<const int> occupants = policy_.occupants(layer);
    for (int slot = 0; slot < std::ssize(occupants); ++slot) {
      if (occupants[slot] >= 0) expected[occupants[slot]] = locate(layer, slot);
    }
    for (const CachePolicy::Move& move : moves_) {
      if (move.layer == layer) expected[move.expert] = {};
    }
    for (int expert = 0; expert < std::ssize(expected); ++expert) {
      const Home actual = home(layer, expert);
      MORAINE_CHECK(actual.gpu == expected[expert].gpu && actual.slot == expected[expert].slot,
                    "expert {} of layer {} is not where the policy put it", expert, layer);
      MORAINE_CHECK(homes(layer)[expert] == table_entry(actual), "the table misplaces expert {} of layer {}", expert,
                    layer);
    }
  }
}

}  // namespace moraine
