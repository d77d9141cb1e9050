#include "engine/encode/encoder_runner.h"

#include "core/check.h"

namespace moraine {

EncoderRunner::Inputs::Inputs(Carver& carver, const OpLimits& limits)
    : step(carver.take<uint32_t>(1)),
      tokens(carver.take<TokenId>(limits.rows)),
      segments(carver.take<TokenId>(limits.rows)),
      positions(carver.take<int32_t>(limits.rows)),
      last_positions(carver.take<int32_t>(limits.rows)),
      slots(carver.take<int32_t>(limits.rows)),
      first_rows(carver.take<int32_t>(limits.sequences)),
      bytes(carver.used()) {}

EncoderRunner::DeviceMemory::DeviceMemory(Carver&& carver, const EncoderModel& encoder, const OpLimits& limits)
    : inputs(carver, limits),
      blocks(limits.rows / EncoderModel::kBlockTokens + limits.sequences),
      table(carver.take<std::byte*>(blocks)),
      keys(carver.take<std::byte>(blocks * encoder.layout().slice_bytes())),
      states(carver.take<float>(size_t{1} * limits.rows * limits.width)),
      scratch(carver.take<float>(size_t{1} * limits.rows * encoder.shape().scratch_width)),
      scores(carver.take<float>(limits.sequences)),
      bytes(carver.used()) {}

EncoderRunner::HostMemory::HostMemory(Carver&& carver, const OpLimits& limits)
    : inputs(carver, limits),
      results(carver.take<float>(size_t{1} * limits.rows * limits.width)),
      bytes(carver.used()) {}

OpLimits EncoderRunner::limits_for(const EncoderModel& encoder, int rows) {
  constexpr int kMostInputs = 64;
  const ModelShape& shape = encoder.shape();
  return {.rows = std::max(rows, kMostInputs),
          .sequences = kMostInputs,
          .context = shape.trained_context,
          .input_cols = shape.longest_row,
          .width = shape.width,
          .heads = shape.heads,
          .head_size = shape.head_size,
          .vocabulary = 1};
}

size_t EncoderRunner::device_bytes(const EncoderModel& encoder, const OpLimits& limits) {
  return DeviceMemory(Carver(), encoder, limits).bytes;
}

size_t EncoderRunner::host_bytes(const OpLimits& limits) { return HostMemory(Carver(), limits).bytes; }

// The table lists the blocks in order and has a stride of 1, so an input's slot is the number of its first block.
EncoderRunner::EncoderRunner(const EncoderModel& encoder, Backend& backend, const OpLimits& limits)
    : encoder_(encoder),
      backend_(backend),
      limits_(limits),
      device_buffer_(backend.allocate(device_bytes(encoder, limits))),
      host_buffer_(backend.allocate_mapped(host_bytes(limits))),
      device_(Carver(device_buffer_.get()), encoder, limits),
      host_(Carver(host_buffer_.get()), limits) {
  std::vector<std::byte*> table(device_.blocks);
  for (size_t block = 0; block < table.size(); ++block)
    table[block] = device_.keys + block * encoder.layout().slice_bytes();
  backend.upload(static_cast<void*>(device_.table), static_cast<const void*>(table.data()),
                 sizeof(std::byte*) * table.size());
  backend.synchronize();
}

void EncoderRunner::begin(std::span<const Input> inputs) {
  MORAINE_CHECK(!inputs.empty() && std::ssize(inputs) <= limits_.sequences, "a batch has {} inputs", inputs.size());
  const Inputs& staged = host_.inputs;
  *staged.step = 1;
  segments_.clear();
  rows_ = next_layer_ = 0;
  for (int slot = 0; const auto& [tokens, second_text] : inputs) {
    const auto count = static_cast<int>(tokens.size());
    MORAINE_CHECK(count > 0 && count <= limits_.context && rows_ + count <= limits_.rows, "an input of {} does not fit",
                  count);
    staged.first_rows[segments_.size()] = rows_;
    segments_.push_back({.first_row = rows_, .count = count, .slot = slot});
    for (int position = 0; position < count; ++position, ++rows_) {
      staged.tokens[rows_] = tokens[position];
      staged.segments[rows_] = second_text > 0 && position >= second_text ? 1 : 0;
      staged.positions[rows_] = position;
      staged.last_positions[rows_] = count - 1;
      staged.slots[rows_] = slot;
    }
    slot += ceil_div(count, EncoderModel::kBlockTokens);
  }
  backend_.upload(device_buffer_.get(), host_buffer_.get(), staged.bytes);
  backend_.announce(Decoding::kNoRows);
  encoder_.embed(step());
}

EncoderStep EncoderRunner::step() const {
  const Inputs& inputs = device_.inputs;
  const auto batch_at = [&](const int32_t* positions) {
    return Batch{.rows = rows_,
                 .step = inputs.step,
                 .positions = positions,
                 .slots = inputs.slots,
                 .kind = StepKind::kPrefill,
                 .segments = segments_};
  };
  return {.backend = backend_,
          .batch = batch_at(inputs.positions),
          .seeing_all = batch_at(inputs.last_positions),
          .tokens = inputs.tokens,
          .segments = inputs.segments,
          .table = {device_.table, 1},
          .states = {device_.states, rows_, limits_.width},
          .scratch = device_.scratch};
}

void EncoderRunner::run_layer() { encoder_.run_layer(step(), next_layer_++); }

std::vector<std::vector<float>> EncoderRunner::finish() {
  const Rows scores{device_.scores, static_cast<int>(segments_.size()), 1};
  if (encoder_.ranks()) encoder_.score(step(), device_.inputs.first_rows, scores);
  const Rows wanted = encoder_.ranks() ? scores : step().states;
  backend_.download(host_.results, wanted.data, sizeof(float) * wanted.size());
  backend_.synchronize();

  std::vector<std::vector<float>> results;
  results.reserve(segments_.size());
  for (const Segment& input : segments_) {
    results.push_back(encoder_.ranks() ? std::vector{host_.results[results.size()]} : pool(input));
  }
  return results;
}

std::vector<float> EncoderRunner::pool(const Segment& input) const {
  const Pooling pooling = encoder_.shape().pooling;
  const int first = input.first_row + (pooling == Pooling::kLast ? input.count - 1 : 0);
  const int count = pooling == Pooling::kMean ? input.count : 1;
  const Rows states{host_.results, rows_, limits_.width};
  std::vector<float> pooled(states.width);
  for (int row = first; row < first + count; ++row) {
    std::transform(pooled.begin(), pooled.end(), states.row(row), pooled.begin(), std::plus());
  }
  for (float& value : pooled) value /= static_cast<float>(count);
  return pooled;
}

}  // namespace moraine
