#include "engine/speculate/model_drafter.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/progress.h"
#include "engine/models/builder.h"
#include "io/file/file_change.h"

namespace moraine {
namespace {

constexpr int kRows = DrafterSizes::kRows;
// A lane goes on across a gap in its entries of so many tokens, as though they had not been there.
constexpr int kLongestGap = 64;
// A small model needs no hidden states, so it reads so much of a prefix that the trunk had stored.
constexpr int kLeadIn = 256;
// A ring that has gone round can be cut back by so many tokens before its window meets keys that were overwritten.
constexpr int kLongestRetreat = 32;

int state_rows(const DrafterSizes& sizes) { return sizes.kv.slots * (kRows + 1); }

size_t states_bytes(const ModelShape& shape, const DrafterSizes& sizes) {
  return sizeof(float) * shape.from_trunk.width * state_rows(sizes);
}

size_t saved_bytes(const ModelShape& shape, const DrafterSizes& sizes) {
  return sizeof(float) * shape.state.floats * sizes.kv.slots;
}

StepRunner::Role role_of(const DrafterSizes& sizes) { return {.slots = sizes.kv.slots, .is_drafter = true}; }

Buffer allocate_any(Backend& backend, size_t bytes) { return bytes > 0 ? backend.allocate(bytes) : nullptr; }

}  // namespace

size_t ModelDrafter::device_bytes(const ModelShape& shape, const DrafterSizes& sizes) {
  return StepRunner::device_bytes(shape, sizes.limits, role_of(sizes)) + sizes.kv.vram_blocks * sizes.format.bytes() +
         sizes.kv.device_scratch(sizes.format, KvPortion(sizes.format)) + states_bytes(shape, sizes) +
         saved_bytes(shape, sizes);
}

size_t ModelDrafter::host_bytes(const ModelShape& shape, const DrafterSizes& sizes) {
  const size_t of_lane =
      2 * (sizeof(TokenId) * sizes.kv.context + sizeof(Place) * sizes.format.blocks_for(sizes.kv.context));
  return StepRunner::host_bytes(shape, sizes.limits) + sizes.kv.host_scratch(sizes.format) +
         Recorder::host_bytes(shape.layers, sizes.limits) + sizes.kv.slots * of_lane;
}

ModelDrafter::ModelDrafter(ModelFile& file, const DrafterSizes& sizes, Backend& backend, cpu::Team& team,
                           const cpu::Kernels& kernels, const StepRunner& trunk)
    : file_(file),
      shape_(file.model->shape()),
      sizes_(sizes),
      backend_(backend),
      trunk_(trunk),
      recorder_(backend, shape_.layers, sizes.limits),
      memory_(sizes.format, sizes.kv, backend),
      view_(memory_.devices().front(), sizes.kv, no_disk_, recorder_),
      experts_(RoutedExperts::reserve(file.weights.expert_layers(), sizes.experts,
                                      {backend, {}, team, kernels, recorder_}, sizes.limits, {})),
      runner_(*file.model, {{backend, shape_.all_layers(), *experts_, view_, recorder_}}, sizes.limits, role_of(sizes)),
      states_(allocate_any(backend, states_bytes(shape_, sizes))),
      saved_(allocate_any(backend, saved_bytes(shape_, sizes))),
      lanes_(sizes.kv.slots) {
  if (sizes.kv.context > sizes.window) view_.narrow_to(sizes.window);
  if (!is_mtp()) return;
  backend.clear(states_.get(), states_bytes(shape_, sizes));  // A row that pads reads the first.
  const Rows states{reinterpret_cast<float*>(states_.get()), state_rows(sizes), shape_.from_trunk.width};
  runner_.read_states_from(states, states.row(sizes.kv.slots * kRows));
}

void ModelDrafter::load() {
  const uint64_t bytes =
      file_.weights.dense_bytes() + RoutedExperts::load_bytes(file_.weights.expert_layers(), sizes_.experts);
  const LoadProgress progress("loading the drafter", bytes);
  dense_.emplace(file_.weights, backend_);
  experts_->load(nullptr);
  for (const Gguf& shard : file_.files.shards()) check_unchanged(*shard.file);
}

void ModelDrafter::warm_up() {
  const bool is_cuda = backend_.info().kind == DeviceKind::kCuda;
  const std::vector<TokenId> tokens(is_cuda ? std::min(kRows, sizes_.kv.context) : 1);
  Chunk chunk = chunk_of(lanes_.front(), tokens, 0);
  chunk.draws = {Draw{}};
  run({&chunk, 1});
  if (is_cuda) runner_.record_all();
}

StepResult ModelDrafter::run(std::span<const Chunk> chunks) {
  StepRecord unused;
  recorder_.take(unused);
  return runner_.run(chunks);
}

ModelDrafter::Lane* ModelDrafter::lane_of(int slot) {
  const auto found = std::ranges::find(lanes_, std::optional(slot), &Lane::slot);
  return found == lanes_.end() ? nullptr : &*found;
}

// How much of a free lane's text a new sequence can keep. The trunk's first row gives the entry after that at the
// latest.
int ModelDrafter::reusable_tokens(const Lane& lane, const Advance& advance) const {
  if (!advance.scope || lane.scope != advance.scope) return 0;
  const auto known = advance.text.first(advance.first_position + 1);
  const auto common = static_cast<int>(std::ranges::mismatch(known, lane.text).in1 - known.begin());
  const int retreat = static_cast<int>(lane.text.size()) - lane.pending - common;
  const bool has_gone_round =
      lane.stored > std::min(sizes_.window, shape_.state.windows.empty() ? INT32_MAX : shape_.state.window);
  const int longest = shape_.state.floats > 0 ? 0 : has_gone_round ? kLongestRetreat : INT32_MAX;
  return common >= lane.unbroken_from && retreat <= longest ? common : 0;
}

// Takes the free lane that holds most of the text, or else the one that has been free longest.
ModelDrafter::Lane* ModelDrafter::take_lane(const Advance& advance) {
  constexpr int kLeastWorthKeeping = 16;  // Less is a template's opening, which is not worth another text's lane.
  Lane* best = nullptr;
  int kept = 0;
  const auto rank = [&](const Lane& lane, int reusable) {
    const bool continues = reusable >= std::min(kLeastWorthKeeping, advance.first_position);
    return std::pair(continues ? reusable : 0, ~lane.left_at);
  };
  for (Lane& lane : lanes_) {
    if (lane.slot) continue;
    const int reusable = reusable_tokens(lane, advance);
    if (best != nullptr && rank(lane, reusable) <= rank(*best, kept)) continue;
    best = &lane;
    kept = reusable;
  }
  if (best == nullptr) return nullptr;
  cut_back(*best, kept);
  best->slot = advance.slot;
  best->scope = advance.scope;
  return best;
}

void ModelDrafter::cut_back(Lane& lane, int length) {
  keep_right_guesses(lane, {});
  const int dropped = static_cast<int>(lane.text.size()) - length;
  lane.stored = length == 0 ? 0 : lane.stored - std::max(dropped - lane.pending, 0);
  lane.pending = length == 0 ? 0 : std::max(lane.pending - dropped, 0);
  lane.unbroken_from = std::min(lane.unbroken_from, length);
  lane.text.resize(length);
}

void ModelDrafter::forget(int slot) {
  Lane* lane = lane_of(slot);
  if (lane == nullptr) return;
  lane->slot.reset();
  lane->left_at = ++departures_;
  if (lane->scope) return;
  lane->guesses.clear();
  cut_back(*lane, 0);
  lane->left_at = 0;
}

void ModelDrafter::copy_state(const Lane& lane, bool saves) {
  const size_t floats = shape_.state.floats;
  if (floats == 0) return;
  const auto width = static_cast<int>(std::gcd(floats, size_t{4096}));
  const auto rows = static_cast<int>(floats / width);
  const Rows live{view_.state(0).of(number_of(lane)), rows, width};
  const Rows saved{reinterpret_cast<float*>(saved_.get()) + number_of(lane) * floats, rows, width};
  copy_rows(backend_, saves ? saved : live, saves ? live : saved);
}

// A small model's right guesses are entries already, unless its state has to go back to before them all. An MTP block's
// had its own hidden states, where an entry has the trunk's. The newest token always stays to be run, for its logits.
void ModelDrafter::keep_right_guesses(Lane& lane, std::span<const TokenId> text) {
  if (lane.guesses.empty()) return;
  copy_state(lane, /*saves=*/false);
  for (const TokenId guess : std::exchange(lane.guesses, {})) {
    const size_t next = lane.text.size();
    if (is_mtp() || shape_.state.floats > 0 || next + 1 >= text.size() || text[next] != guess) return;
    lane.text.push_back(guess);
    ++lane.stored;
  }
}

void ModelDrafter::follow(std::span<const Advance> advances) {
  for (const Advance& advance : advances) {
    Lane* lane = lane_of(advance.slot);
    if (lane == nullptr) lane = take_lane(advance);
    if (lane != nullptr) add_entries(*lane, advance);
  }
}

// The trunk's row for one position gives the entry for the next. What lies more than a window before the end of the
// text is left out.
void ModelDrafter::add_entries(Lane& lane, const Advance& advance) {
  keep_right_guesses(lane, advance.text);
  const auto length = [&] { return static_cast<int>(lane.text.size()); };
  const auto extend_to = [&](int end) {
    lane.text.insert(lane.text.end(), advance.text.begin() + length(), advance.text.begin() + end);
  };
  const int end = advance.first_position + advance.count + 1;
  const int first = std::max(advance.first_position + 1 - (is_mtp() ? 0 : kLeadIn),
                             static_cast<int>(advance.text.size()) - sizes_.window);
  if (first >= end) return;
  if (first > length()) {
    if (first - length() > kLongestGap) cut_back(lane, 0);
    store_pending(lane, lane.pending);
    extend_to(first);
    lane.unbroken_from = first;
  }
  while (length() < end) {
    if (lane.first_state + lane.pending == kRows) store_pending(lane, lane.pending);
    if (lane.pending == 0) lane.first_state = 0;
    const int place = lane.first_state + lane.pending;
    const int count = std::min(kRows - place, end - length());
    if (is_mtp()) {
      const int width = shape_.from_trunk.width;
      const Rows from = trunk_.hidden_states(shape_.from_trunk.is_residual,
                                             advance.first_row + length() - 1 - advance.first_position, count);
      float* to =
          reinterpret_cast<float*>(states_.get()) + (static_cast<size_t>(number_of(lane)) * kRows + place) * width;
      copy_rows(backend_, {to, count, width}, from);
    }
    extend_to(length() + count);
    lane.pending += count;
  }
}

Chunk ModelDrafter::chunk_of(Lane& lane, std::span<const TokenId> tokens, int first_position) {
  const int own = sizes_.blocks_in_lane();
  const int needed = sizes_.format.blocks_for(first_position + static_cast<int>(tokens.size()));
  for (auto index = static_cast<int>(lane.blocks.size()); index < needed; ++index) {
    lane.blocks.push_back({kDeviceTier, number_of(lane) * own + (index == 0 ? 0 : 1 + (index - 1) % (own - 1))});
  }
  return {.slot = number_of(lane),
          .first_position = first_position,
          .tokens = tokens,
          .blocks = std::span(lane.blocks).first(needed)};
}

// The chunk for the first `count` pending entries, which count as stored from now on.
Chunk ModelDrafter::take_pending(Lane& lane, int count) {
  Chunk chunk = chunk_of(lane, std::span(lane.text).last(lane.pending).first(count), lane.stored);
  chunk.first_state = number_of(lane) * kRows + lane.first_state;
  lane.stored += count;
  lane.first_state += count;
  lane.pending -= count;
  return chunk;
}

void ModelDrafter::store_pending(Lane& lane, int count) {
  if (count > 0) run(std::array{take_pending(lane, count)});
}

void ModelDrafter::propose(std::span<Proposal> proposals) {
  std::vector<std::pair<Proposal*, Lane*>> drafting;
  for (Proposal& proposal : proposals) {
    if (!proposal.is_open()) continue;
    Lane* lane = lane_of(proposal.slot);
    const bool can_draft =
        lane != nullptr && lane->text.size() == proposal.text.size() && (lane->pending > 0 || !proposal.drafts.empty());
    if (!can_draft) {
      proposal.room = static_cast<int>(proposal.drafts.size());
      continue;
    }
    if (lane->pending > kRows / kMostDraftedSequences) store_pending(*lane, lane->pending - 1);
    drafting.emplace_back(&proposal, lane);
  }
  if (drafting.empty()) return;

  std::vector<Chunk> chunks;
  for (const auto& [proposal, lane] : drafting) {
    if (proposal->drafts.empty()) {
      chunks.push_back(take_pending(*lane, lane->pending));
    } else {
      if (lane->guesses.empty()) copy_state(*lane, /*saves=*/true);
      const int position = lane->stored + static_cast<int>(lane->guesses.size());
      lane->guesses.push_back(proposal->drafts.back().token);
      chunks.push_back(chunk_of(*lane, std::span(lane->guesses).last(1), position));
      chunks.back().first_state = sizes_.kv.slots * kRows + lane->last_output;
    }
    chunks.back().draws = {proposal->draws[proposal->drafts.size()]};
  }
  const StepResult result = run(chunks);
  for (int i = 0; const auto& [proposal, lane] : drafting) {
    const Output& output = result.outputs[lane->last_output = i++];
    if (output.token < trunk_.vocabulary()) {
      proposal->drafts.push_back({output.token, output.likelihood >= 0 ? std::min(output.likelihood, 1.0F) : 0});
    } else {
      proposal->room = static_cast<int>(proposal->drafts.size());  // The drafter's tables are padded further.
    }
  }
}

}  // namespace moraine
