#include "engine/schedule/adjusted_draws.h"

#include <algorithm>
#include <utility>

#include "core/ops/batch_parts.h"

namespace moraine {
namespace {

constexpr int kMostRows = 32;

int mask_words(int vocabulary) { return ceil_div(vocabulary, 64); }

}  // namespace

AdjustedDraws::Memory::Memory(std::byte* memory, int vocabulary)
    : carver(memory),
      adjustments(carver.take<Adjustment>(kMostRows)),
      draws(carver.take<Draw>(kMostRows)),
      masks(carver.take<uint64_t>(size_t{kMostRows} * mask_words(vocabulary))),
      edits(carver.take<LogitEdit>(vocabulary)) {}

size_t AdjustedDraws::host_bytes(int vocabulary) { return Memory(nullptr, vocabulary).carver.used(); }

AdjustedDraws::AdjustedDraws(Backend& backend, Recorder& recorder, Rows logits, TokenId* tokens)
    : backend_(backend),
      recorder_(recorder),
      logits_(logits),
      tokens_(tokens),
      buffer_(backend.allocate_mapped(host_bytes(logits.width))),
      memory_(buffer_.get(), logits.width) {}

void AdjustedDraws::reset() { rows_ = edits_ = pending_ = 0; }

void AdjustedDraws::add(int output, const Adjustment& adjustment, const Draw& draw) {
  const bool is_full = rows_ == kMostRows || edits_ + adjustment.edit_count > logits_.width;
  if (is_full || output != first_output_ + pending_) flush();
  if (is_full) {
    backend_.synchronize();
    reset();
  }
  if (pending_++ == 0) first_output_ = output;

  const int words = adjustment.allowed == nullptr ? 0 : mask_words(logits_.width);
  uint64_t* mask = words == 0 ? nullptr : memory_.masks + static_cast<size_t>(rows_) * words;
  std::copy_n(adjustment.allowed, words, mask);
  std::copy_n(adjustment.edits, adjustment.edit_count, memory_.edits + edits_);
  memory_.adjustments[rows_] = {mask, memory_.edits + edits_, adjustment.edit_count};
  memory_.draws[rows_++] = draw;
  edits_ += adjustment.edit_count;
  recorder_.count(kStepBytes, sizeof(uint64_t) * words + sizeof(LogitEdit) * adjustment.edit_count);
}

void AdjustedDraws::flush() {
  if (pending_ == 0) return;
  const Rows logits = part_of(logits_, first_output_, pending_);
  const int first = rows_ - std::exchange(pending_, 0);
  backend_.run(ops::AdjustLogits{logits, memory_.adjustments + first});
  backend_.run(ops::Sample{tokens_ + first_output_, logits, memory_.draws + first});
}

}  // namespace moraine
