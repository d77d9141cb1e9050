#include "engine/schedule/step_runner.h"

#include <cstdlib>
#include <numeric>

#include "core/check.h"

namespace moraine {
namespace {

// The place of a chunk's first output among the step's, given the outputs of the chunks before it.
size_t first_output(const StepShape& shape, int first_row, size_t earlier) {
  return shape.is_decode() ? first_row : earlier;
}

}  // namespace

StepRunner::Results StepRunner::lay_out_results(Carver& carver, const OpLimits& limits) {
  return {carver.take<TokenId>(limits.sequences), carver.take<float>(limits.sequences),
          carver.take<float>(static_cast<size_t>(limits.sequences) * limits.vocabulary)};
}

size_t StepRunner::result_bytes(const OpLimits& limits) {
  Carver sizes;
  lay_out_results(sizes, limits);
  return sizes.used();
}

size_t StepRunner::mapped_bytes(const ModelShape& shape, const OpLimits& limits, size_t partitions) {
  Carver sizes;
  sizes.take<std::byte>(StepInputs::bytes(shape.table, limits.most_rows(), limits.sequences));
  sizes.take<std::byte>(partitions > 1 ? PartitionRunner::handover_bytes(shape, limits) : 0);
  return sizes.used() + result_bytes(limits);
}

size_t StepRunner::host_bytes(const ModelShape& shape, const OpLimits& limits, size_t partitions) {
  return mapped_bytes(shape, limits, partitions) + AdjustedDraws::host_bytes(limits.vocabulary) +
         TableReader::host_bytes(shape.table, limits.most_rows());
}

size_t StepRunner::device_bytes(const ModelShape& shape, const OpLimits& limits, const Role& role) {
  return PartitionRunner::device_bytes(shape, limits, role.drafts > 0) + result_bytes(limits);
}

StepRunner::StepRunner(const Model& model, const std::vector<LoadedPartition>& partitions, const OpLimits& limits,
                       const Role& role)
    : backend_(partitions.back().backend),
      model_(model),
      recorder_(partitions.back().recorder),
      limits_(limits),
      role_(role),
      device_memory_(backend_.allocate(result_bytes(limits))),
      host_memory_(backend_.allocate_mapped(mapped_bytes(model.shape(), limits, partitions.size()))) {
  for (const LoadedPartition& partition : partitions)
    partitions_.emplace_back(partition, model, limits, role.drafts > 0);
  activations_ = &partitions_.back().activations(/*of_pass=*/false);
  Carver device(device_memory_.get());
  device_ = lay_out_results(device, limits);
  Carver host(host_memory_.get());
  inputs_ = host.take<std::byte>(StepInputs::bytes(model.shape().table, limits.most_rows(), limits.sequences));
  const size_t handover = partitions.size() > 1 ? PartitionRunner::handover_bytes(model.shape(), limits) : 0;
  handover_ = {host.take<std::byte>(handover), handover};
  host_ = lay_out_results(host, limits);
  adjusted_.emplace(backend_, recorder_, Rows{device_.logits, limits.sequences, limits.vocabulary}, device_.sampled);
  if (model.shape().table.tensor != nullptr) table_.emplace(model.shape().table);
}

// The padded size of a decode batch, so that a few CUDA graphs serve every size. Small batches are exact, since padding
// would be a large share of their work.
int StepRunner::bucket(int sequences) const {
  return std::min(sequences <= 8 ? sequences : round_up(sequences, 8), role_.slots);
}

StepShape StepRunner::shape_of(std::span<const Chunk> chunks) const {
  const auto sequences = static_cast<int>(chunks.size());
  int rows = 0;
  int drafts = 0;
  for (const Chunk& chunk : chunks) {
    rows += static_cast<int>(chunk.tokens.size());
    drafts = std::max(drafts, chunk.drafts);
  }
  MORAINE_CHECK(rows <= limits_.most_rows() && sequences <= role_.slots, "a step has {} rows of {} sequences", rows,
                sequences);
  const bool reads_hidden =
      std::ranges::any_of(chunks, [](const Chunk& chunk) { return chunk.wants_hidden || chunk.wants_scores; });
  if (!reads_hidden && std::ranges::all_of(chunks, &Chunk::decodes)) {
    MORAINE_CHECK(drafts <= role_.drafts && bucket(sequences) * (drafts + 1) <= limits_.sequences,
                  "a step of {} sequences has {} drafts", sequences, drafts);
    return StepShape::decode({.sequences = bucket(sequences), .rows_per_sequence = drafts + 1});
  }
  MORAINE_CHECK(drafts == 0, "a step with a prompt in it has drafts");
  const auto outputs = static_cast<int>(std::ranges::count_if(chunks, &Chunk::wants_output));
  const bool hidden = reads_hidden || std::ranges::any_of(chunks, &Chunk::feeds_drafter);
  StepShape shape = StepShape::prefill({.rows = rows, .outputs = outputs, .hidden = hidden});
  shape.stores_only = outputs == 0 && model_.shape().from_trunk.width > 0;
  return shape;
}

StepResult StepRunner::run(std::span<const Chunk> chunks) {
  const StepShape shape = shape_of(chunks);
  MORAINE_CHECK(shape.rows <= limits_.rows, "a step of {} rows is no pass", shape.rows);
  StepResult result = execute(chunks, shape);
  add_outputs(chunks, shape, result);
  return result;
}

StepResult StepRunner::run_slice(std::span<const Chunk> chunks, const SliceRequest& request) {
  const StepShape shape = shape_of(chunks);
  MORAINE_CHECK(!shape.is_decode() && shape.rows <= limits_.pass_rows, "a step of {} rows cannot be a pass",
                shape.rows);
  std::vector<PartitionRunner::Slice> slices;
  slices.reserve(partitions_.size());
  for (const PartitionRunner& runner : partitions_) {
    slices.push_back(
        {PassSlice(model_.shape(), shape.rows, limits_.rows, request, runner.partition().layers), request});
  }
  StepResult result = execute(chunks, shape, slices);
  for (const PartitionRunner::Slice& slice : slices) {
    result.parts += slice.parts_run;
    if (slice.parts_run > 0) result.done = slice.plan.parts()[slice.parts_run - 1].done;
  }
  MORAINE_CHECK(result.parts > 0, "a pass has no part {}", request.first_part);
  result.is_complete = slices.back().completes();
  if (result.is_complete) add_outputs(chunks, shape, result);
  return result;
}

void StepRunner::add_outputs(std::span<const Chunk> chunks, const StepShape& shape, StepResult& result) const {
  const auto vocabulary = static_cast<size_t>(limits_.vocabulary);
  for (size_t c = 0; c < chunks.size(); ++c) {
    const size_t first = first_output(shape, result.first_rows[c], result.outputs.size());
    for (size_t i = first; i < first + chunks[c].draws.size(); ++i) {
      result.outputs.push_back({host_.sampled[i],
                                {host_.logits + i * vocabulary, chunks[c].wants_logits ? vocabulary : 0},
                                host_.likelihoods[i]});
    }
  }
}

void StepRunner::settle(std::span<const Chunk> chunks, std::span<const int> kept) {
  const StepShape shape = shape_of(chunks);
  if (!shape.verifies_drafts()) return;
  const StepInputs inputs(inputs_, model_.shape().table, shape.rows, shape.outputs);
  for (size_t i = 0; i < chunks.size(); ++i) {
    int32_t* positions = inputs.positions + i * shape.rows_per_sequence;
    std::fill(positions + kept[i], positions + shape.rows_per_sequence, -1);
  }
  for (PartitionRunner& runner : partitions_) runner.settle(work_for(chunks, shape, {}), kept);
}

Rows StepRunner::hidden_states(bool as_residual, int first_row, int count) const {
  const int width = as_residual ? model_.shape().residual_width() : limits_.width;
  return {(as_residual ? activations_->residual : activations_->normed) + static_cast<size_t>(first_row) * width, count,
          width};
}

// The step's own logits are on the host by now, so their buffer on the device is reused for the prompt's,
// limits_.sequences rows at a time.
void StepRunner::each_row_of_logits(int first_row, int count,
                                    const std::function<void(std::span<const float>)>& visit) {
  std::vector<float> logits(limits_.vocabulary);
  for (int done = 0; done < count; done += limits_.sequences) {
    const Rows hidden{activations_->normed + static_cast<size_t>(first_row + done) * limits_.width,
                      std::min(limits_.sequences, count - done), limits_.width};
    model_.project_logits(backend_, device_.logits, hidden);
    for (int row = 0; row < hidden.count; ++row) {
      backend_.download(logits.data(), device_.logits + row * logits.size(), sizeof(float) * logits.size());
      backend_.synchronize();
      visit(logits);
    }
  }
}

void StepRunner::record_all() {
  for (int sequences = 1; sequences <= role_.slots; ++sequences) {
    if (sequences == bucket(sequences)) execute({}, StepShape::decode({.sequences = sequences}));
  }
  if (role_.drafts > 0) execute({}, StepShape::decode({.sequences = 1, .rows_per_sequence = role_.drafts + 1}));
}

// Returns each chunk's first row.
std::vector<int> StepRunner::stage(std::span<const Chunk> chunks, const StepShape& shape, bool reads_table) {
  const StepInputs inputs(inputs_, model_.shape().table, shape.rows, shape.outputs);
  const size_t bytes = reads_table ? inputs.carver.used() : inputs.bytes_before_tables;
  std::memset(inputs_, 0, bytes);
  std::fill_n(inputs.positions, shape.rows, -1);
  std::fill_n(inputs.output_positions, shape.outputs, -1);
  if (++step_ == 0) ++step_;
  *inputs.step = step_;
  recorder_.count(kStepBytes, bytes);
  segments_.clear();
  // A small model's tables may be padded less than the trunk's, whose tokens it reads.
  const auto known = [&](TokenId token) { return token < limits_.vocabulary ? token : 0; };
  std::vector<int> first_rows;
  int row = 0;
  size_t output = 0;
  for (const Chunk& chunk : chunks) {
    const auto count = static_cast<int>(chunk.tokens.size());
    const int taken = shape.is_decode() ? shape.rows_per_sequence : count;
    first_rows.push_back(row);
    if (!shape.is_decode()) segments_.push_back({row, count, chunk.first_position, chunk.slot});
    std::ranges::transform(chunk.tokens, inputs.tokens + row, known);
    std::iota(inputs.positions + row, inputs.positions + row + count, chunk.first_position);
    std::iota(inputs.states + row, inputs.states + row + count, chunk.first_state);
    std::fill_n(inputs.slots + row, taken, chunk.slot);
    output = first_output(shape, row, output);
    for (int sampled = row + count - static_cast<int>(chunk.draws.size()); const Draw& draw : chunk.draws) {
      inputs.output_tokens[output] = inputs.tokens[sampled];
      inputs.output_rows[output] = sampled;
      inputs.output_positions[output] = inputs.positions[sampled++];
      inputs.output_slots[output] = chunk.slot;
      inputs.draws[output++] = chunk.adjust ? Draw{} : draw;  // The cheapest, if it is going to be made again.
    }
    row += taken;
  }
  if (table_ && reads_table)
    recorder_.on_host(Activity::kTable, Span::kNoLayer, [&] { stage_table_rows(chunks, first_rows, inputs); });
  return first_rows;
}

// The first prompt that goes on past this step has its next chunk read ahead, taken to be as long as this one.
void StepRunner::stage_table_rows(std::span<const Chunk> chunks, std::span<const int> first_rows,
                                  const StepInputs& inputs) {
  const HostTable& table = model_.shape().table;
  std::optional<TableReader::Tokens> next;
  for (size_t index = 0; const Chunk& chunk : chunks) {
    const size_t row = first_rows[index++];
    const auto count = static_cast<int>(chunk.tokens.size());
    for (size_t i = 0; i < table.lookups.size(); ++i) {
      std::byte* out = inputs.table_rows[i] + row * table.lookups[i].rows * table.row_bytes();
      table_->read(i, {chunk.text, chunk.first_position, count}, out);
    }
    const int end = chunk.first_position + count;
    const int left = static_cast<int>(chunk.text.size()) - end;
    if (!next && left > 0) next = {chunk.text, end, std::min(count, left)};
  }
  if (next) table_->read_ahead(*next);
}

// Queues the copies of the logits and hidden states that chunks want on the host.
void StepRunner::download_results(std::span<const Chunk> chunks, const StepShape& shape, StepResult& result) {
  const auto download = [&](float* host, const float* device, size_t values) {
    backend_.download(host, device, sizeof(float) * values);
    recorder_.count(kStepBytes, sizeof(float) * values);
  };
  size_t output = 0;
  for (size_t i = 0; i < chunks.size(); ++i) {
    output = first_output(shape, result.first_rows[i], output);
    const size_t at = output * limits_.vocabulary;
    const size_t values = chunks[i].draws.size() * limits_.vocabulary;
    if (chunks[i].wants_logits && values > 0) download(host_.logits + at, device_.logits + at, values);
    output += chunks[i].draws.size();
  }
  const float* hidden = activations_->normed;
  for (const Chunk& chunk : chunks) {
    const size_t values = chunk.tokens.size() * limits_.width;
    if (chunk.wants_hidden) download(result.hidden.emplace_back(values).data(), hidden, values);
    hidden += values;
  }
}

void StepRunner::draw_adjusted(std::span<const Chunk> chunks, const StepShape& shape, const StepResult& result) {
  if (std::ranges::none_of(chunks, [](const Chunk& chunk) { return chunk.adjust != nullptr; })) return;
  AdjustedDraws& adjusted = adjusted_.value();
  adjusted.reset();
  for (size_t i = 0, output = 0; i < chunks.size(); output += chunks[i++].draws.size()) {
    output = first_output(shape, result.first_rows[i], output);
    if (chunks[i].adjust) adjusted.add(static_cast<int>(output), chunks[i].adjust(), chunks[i].draws.front());
  }
  adjusted.flush();
  backend_.download(host_.sampled, device_.sampled, sizeof(TokenId) * shape.outputs);
}

ExpertStep StepRunner::expert_step(std::span<const Chunk> chunks, const StepShape& shape) const {
  ExpertStep step{.number = step_,
                  .decodes = shape.is_decode(),
                  .rehearses = shape.rehearses,
                  .rows = shape.rows,
                  .rows_per_sequence = std::max(shape.rows_per_sequence, 1)};
  for (const Chunk& chunk : chunks) {
    const auto tokens = static_cast<int>(chunk.tokens.size());
    step.tokens += tokens;
    step.last_tokens +=
        model_.shape().ends_with_experts && !shape.hidden ? static_cast<int>(chunk.draws.size()) : tokens;
    step.keys += (chunk.first_position + tokens / 2.0) * tokens / shape.rows;
  }
  return step;
}

PartitionRunner::Work StepRunner::work_for(std::span<const Chunk> chunks, const StepShape& shape,
                                           std::span<const KvView::Sequence> sequences) const {
  const bool has_decoded_rows = std::ranges::any_of(chunks, &Chunk::decodes);
  return {.shape = shape,
          .graph_key = (shape.is_decode() ? shape.graph_key() : 0) | static_cast<int>(role_.is_drafter) << 24,
          .inputs = inputs_,
          .segments = segments_,
          .sequences = sequences,
          .decoding = shape.is_decode()  ? Decoding::kAllRows
                      : has_decoded_rows ? Decoding::kSomeRows
                                         : Decoding::kNoRows,
          .experts = expert_step(chunks, shape),
          .earlier = earlier_,
          .logits = device_.logits};
}

// What the primary device does after the model's last layer.
PartitionRunner::Ending StepRunner::ending_for(std::span<const Chunk> chunks, const StepShape& shape,
                                               StepResult& result) {
  PartitionRunner::Ending ending{.after_launch = [=, this, &result] { download_results(chunks, shape, result); },
                                 .after_uploads = [=, this, &result] { draw_adjusted(chunks, shape, result); }};
  if (!shape.logits) return ending;
  const Rows logits{device_.logits, shape.outputs, limits_.vocabulary};
  ending.sample = [this, logits](const StepInputs& inputs) {
    backend_.run(ops::Sample{device_.sampled, logits, inputs.draws});
    if (role_.is_drafter) backend_.run(ops::Likelihood{device_.likelihoods, logits, device_.sampled});
  };
  ending.download_tokens = [this, logits] {
    backend_.download(host_.sampled, device_.sampled, sizeof(TokenId) * logits.count);
    if (role_.is_drafter) backend_.download(host_.likelihoods, device_.likelihoods, sizeof(float) * logits.count);
  };
  return ending;
}

// Runs partition `index`, with the hand-overs before and after it.
void StepRunner::run_partition(size_t index, const PartitionRunner::Work& work, const PartitionRunner::Ending& ending,
                               PartitionRunner::Slice* slice, ExpertCounts& counts) {
  PartitionRunner& runner = partitions_[index];
  const LoadedPartition& partition = runner.partition();
  const int rows = work.shape.rows;
  if (partition.bind_weights) partition.bind_weights();
  if (index > 0 && slice == nullptr) runner.receive(handover_.data(), rows);
  if (index > 0 && slice != nullptr && slice->plan.is_first()) {
    runner.take_pass_from(partitions_[index - 1], handover_, rows);
  }
  PartitionRunner::Ending hands_over;
  if (slice == nullptr) hands_over.after_launch = [&] { runner.send(handover_.data(), rows); };
  ExpertCounts own = runner.run(work, index + 1 == partitions_.size() ? ending : hands_over, slice);

  const std::vector<uint64_t> hits = std::exchange(own.gpu_hits, {});
  for (size_t gpu = 0; gpu < hits.size(); ++gpu) {
    own.gpu_hits.resize(std::max<size_t>(own.gpu_hits.size(), partition.gpus[gpu] + 1));
    own.gpu_hits[partition.gpus[gpu]] = hits[gpu];
  }
  counts += own;
}

StepResult StepRunner::execute(std::span<const Chunk> chunks, const StepShape& shape,
                               std::span<PartitionRunner::Slice> slices) {
  activations_ = &partitions_.back().activations(/*of_pass=*/!slices.empty());
  const bool reads_table =
      slices.empty() || std::ranges::any_of(slices, [](const auto& slice) { return slice.plan.is_first(); });
  StepResult result{.first_rows = stage(chunks, shape, reads_table), .decoded = shape.is_decode()};
  std::vector<KvView::Sequence> sequences;
  sequences.reserve(chunks.size());
  for (const Chunk& chunk : chunks) {
    sequences.push_back({chunk.slot, chunk.blocks, chunk.first_position, static_cast<int>(chunk.tokens.size())});
  }

  const PartitionRunner::Work work = work_for(chunks, shape, sequences);
  const PartitionRunner::Ending ending = ending_for(chunks, shape, result);
  const auto run_all = [&] {
    for (size_t index = 0; index < partitions_.size(); ++index) {
      PartitionRunner::Slice* slice = slices.empty() ? nullptr : &slices[index];
      if (slice != nullptr && slice->plan.parts().empty()) continue;
      if (pretended_tokens_ > 0) partitions_[index].partition().kv.pretend(pretended_tokens_);
      run_partition(index, work, ending, slice, result.experts);
      if (slice != nullptr && !slice->is_done()) return;
    }
  };
  const std::exception_ptr failure = first_failure({run_all});
  pretended_tokens_ = 0;
  // Between steps the weights are the primary device's, for scores and for the drafter.
  if (const LoadedPartition& primary = partitions_.back().partition(); primary.bind_weights) primary.bind_weights();
  if (failure) std::rethrow_exception(failure);
  return result;
}

}  // namespace moraine
