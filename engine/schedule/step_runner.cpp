#include "engine/schedule/step_runner.h"

#include <cstdlib>
#include <numeric>

#include "core/clock.h"
#include "core/log.h"
#include "core/spin.h"
#include "experts/routed_experts.h"

namespace moraine {
namespace {

size_t input_bytes(const ModelShape& shape, const OpLimits& limits, int rows) {
  return rows == 0 ? 0 : StepInputs(nullptr, shape.table, rows, limits.sequences).carver.used();
}

size_t journal_floats(const ModelShape& shape, const OpLimits& limits, const StepRunner::Role& role) {
  return role.drafts > 0 ? static_cast<size_t>(shape.journal_width) * limits.sequences : 0;
}

// The place of a chunk's first output among the step's, given the outputs of the chunks before it.
size_t first_output(const StepShape& shape, int first_row, size_t earlier) {
  return shape.is_decode() ? first_row : earlier;
}

// Three minutes: well beyond the mailbox's patience, which is all that a graph waits for.
constexpr std::chrono::seconds kHangTick{10};
constexpr int kHangTicks = 18;

// Only the end of the process frees the GPU, and the step thread, which waits inside the driver, cannot be unwound. The
// disk tier survives this exit as it does a kill.
[[noreturn]] void exit_on_hang() {
  log::error("the GPU has hung: a step has not finished in {} s. If that happens again, try --set gpu.graphs=off",
             (kHangTicks * kHangTick).count());
  std::quick_exit(static_cast<int>(Fault::kInternal));
}

}  // namespace

StepRunner::Exchange StepRunner::lay_out_exchange(Carver& carver, const ModelShape& shape, const OpLimits& limits,
                                                  int rows) {
  return {carver.take<std::byte>(input_bytes(shape, limits, rows)), carver.take<TokenId>(limits.sequences),
          carver.take<float>(limits.sequences),
          carver.take<float>(static_cast<size_t>(limits.sequences) * limits.vocabulary)};
}

size_t StepRunner::host_exchange_bytes(const ModelShape& shape, const OpLimits& limits) {
  Carver sizes;
  lay_out_exchange(sizes, shape, limits, limits.most_rows());
  return sizes.used();
}

size_t StepRunner::host_bytes(const ModelShape& shape, const OpLimits& limits) {
  return host_exchange_bytes(shape, limits) + AdjustedDraws::host_bytes(limits.vocabulary) +
         TableReader::host_bytes(shape.table, limits.most_rows());
}

size_t StepRunner::device_bytes(const ModelShape& shape, const OpLimits& limits, const Role& role) {
  Carver sizes;
  const StepMemory memory(sizes, shape, limits);
  sizes.take<float>(journal_floats(shape, limits, role));
  sizes.take<std::byte>(input_bytes(shape, limits, limits.pass_rows));
  lay_out_exchange(sizes, shape, limits, limits.rows);
  return sizes.used();
}

StepRunner::StepRunner(Backend& backend, const Model& model, RoutedExperts& experts, KvView& kv, Recorder& recorder,
                       const OpLimits& limits, const Role& role)
    : backend_(backend),
      model_(model),
      experts_(experts),
      kv_(kv),
      recorder_(recorder),
      limits_(limits),
      role_(role),
      device_memory_(backend.allocate(device_bytes(model.shape(), limits, role))),
      host_memory_(backend.allocate_mapped(host_exchange_bytes(model.shape(), limits))),
      device_carver_(device_memory_.get()),
      memory_(device_carver_, model.shape(), limits) {
  journal_memory_ = device_carver_.take<float>(journal_floats(model.shape(), limits, role));
  pass_inputs_ = device_carver_.take<std::byte>(input_bytes(model.shape(), limits, limits.pass_rows));
  device_ = lay_out_exchange(device_carver_, model.shape(), limits, limits.rows);
  Carver host(host_memory_.get());
  host_ = lay_out_exchange(host, model.shape(), limits, limits.most_rows());
  adjusted_.emplace(backend, recorder, Rows{device_.logits, limits.sequences, limits.vocabulary}, device_.sampled);
  if (model.shape().table.tensor != nullptr) table_.emplace(model.shape().table);
  if (backend.info().kind == DeviceKind::kCuda) hang_guard_.emplace(kHangTick, kHangTicks, exit_on_hang);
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

int StepRunner::graph_key(const StepShape& shape, bool settles) const {
  return shape.graph_key() | static_cast<int>(settles) << 24 | static_cast<int>(role_.is_drafter) << 25;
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
  Slice slice{PassSlice(model_.shape(), shape.rows, limits_.rows, request), request};
  StepResult result = execute(chunks, shape, &slice);
  result.parts = slice.parts_run;
  result.is_complete = slice.completes();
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

// The step's inputs are sent again, with the rejected rows turned into padding.
void StepRunner::settle(std::span<const Chunk> chunks, std::span<const int> kept) {
  const StepShape shape = shape_of(chunks);
  if (!shape.verifies_drafts()) return;
  experts_.keep_rows(kept);
  if (model_.shape().journal_width == 0) return;

  const StepInputs on_host(host_.inputs, model_.shape().table, shape.rows, shape.outputs);
  for (size_t i = 0; i < chunks.size(); ++i) {
    int32_t* positions = on_host.positions + i * shape.rows_per_sequence;
    std::fill(positions + kept[i], positions + shape.rows_per_sequence, -1);
  }
  const StepInputs inputs(device_.inputs, model_.shape().table, shape.rows, shape.outputs);
  const auto enqueue_replay = [&] {
    backend_.upload(inputs.positions, on_host.positions, sizeof(int32_t) * shape.rows);
    recorder_.on_device(Activity::kDevice, Span::kNoLayer,
                        [&] { journals_.at(graph_key(shape)).replay(backend_, batch_of(shape, inputs)); });
  };
  const int64_t launched = host_time();
  const std::exception_ptr failure = run_and_synchronize(backend_, [&] {
    recorder_.replay(graph_key(shape, /*settles=*/true), enqueue_replay);
    for (Spin spin; !backend_.idle();) spin.pause();  // It takes less time than waking would.
  });
  recorder_.collect(launched, !failure);
  if (failure) std::rethrow_exception(failure);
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
  const StepInputs inputs(host_.inputs, model_.shape().table, shape.rows, shape.outputs);
  const size_t bytes = reads_table ? inputs.carver.used() : inputs.bytes_before_tables;
  std::memset(host_.inputs, 0, bytes);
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

void StepRunner::enqueue(const StepShape& shape, Slice* slice) {
  std::byte* memory = slice != nullptr ? pass_inputs_ : device_.inputs;
  const StepInputs inputs(memory, model_.shape().table, shape.rows, shape.outputs);
  const bool has_table = slice != nullptr && !slice->plan.is_first();
  backend_.upload(memory, host_.inputs, has_table ? inputs.bytes_before_tables : inputs.carver.used());
  recorder_.on_device(Activity::kDevice, Span::kNoLayer, [&] { compute(shape, inputs, slice); });
  if (!shape.logits || (slice != nullptr && !slice->completes())) return;
  backend_.download(host_.sampled, device_.sampled, sizeof(TokenId) * shape.outputs);
  if (role_.is_drafter) backend_.download(host_.likelihoods, device_.likelihoods, sizeof(float) * shape.outputs);
}

Batch StepRunner::batch_of(const StepShape& shape, const StepInputs& inputs) const {
  return {.rows = shape.rows,
          .step = inputs.step,
          .positions = inputs.positions,
          .slots = inputs.slots,
          .kind = shape.kind,
          .rows_per_sequence = shape.rows_per_sequence,
          .segments = segments_};
}

void StepRunner::compute(const StepShape& shape, const StepInputs& inputs, Slice* slice) {
  Batch batch = batch_of(shape, inputs);
  batch.is_tentative = shape.verifies_drafts();
  Journal* journal = nullptr;
  if (batch.is_tentative) {
    const Journal empty(journal_memory_, journal_floats(model_.shape(), limits_, role_));
    journal = &journals_.insert_or_assign(graph_key(shape), empty).first->second;
  }
  const Batch outputs{
      .rows = shape.outputs, .step = inputs.step, .positions = inputs.output_positions, .slots = inputs.output_slots};
  const Step step{.backend = backend_,
                  .experts = experts_,
                  .kv = kv_,
                  .recorder = recorder_,
                  .shape = model_.shape(),
                  .memory = *activations_,
                  .batch = batch,
                  .tokens = inputs.tokens,
                  .table_rows = inputs.table_rows,
                  .outputs = shape.is_decode() ? batch : outputs,
                  .output_tokens = inputs.output_tokens,
                  .output_rows = shape.is_decode() ? nullptr : inputs.output_rows,
                  .logits = shape.logits ? device_.logits : nullptr,
                  .wants_hidden = shape.hidden,
                  .journal = journal,
                  .earlier = {earlier_.all, inputs.states, earlier_.results},
                  .stores_only = shape.stores_only,
                  .chunk_rows = limits_.rows};
  slice != nullptr ? run_parts(step, *slice) : model_.forward(step);
  if (!shape.logits || (slice != nullptr && !slice->completes())) return;
  const Rows logits{device_.logits, shape.outputs, limits_.vocabulary};
  backend_.run(ops::Sample{device_.sampled, logits, inputs.draws});
  if (role_.is_drafter) backend_.run(ops::Likelihood{device_.likelihoods, logits, device_.sampled});
}

void StepRunner::run_parts(const Step& step, Slice& slice) {
  for (const PassSlice::Part& part : slice.plan.parts()) {
    if (slice.parts_run > 0 && slice.request.is_interrupted) {
      backend_.synchronize();  // What is queued cannot be taken back. Uploads go on meanwhile.
      if (slice.request.is_interrupted()) return;
    }
    model_.run_leg(StepPart(step, part.first_row, part.rows), part.leg);
    ++slice.parts_run;
  }
}

// Only CUDA graphs are watched. An eager step may rightly take as long as the CPU and the disk do.
void StepRunner::watch_for_hang(bool watched) {
  if (hang_guard_) hang_guard_->watch(watched);
}

void StepRunner::launch(const StepShape& shape, bool has_sequences, Slice* slice) {
  const bool experts_answer_in_time = !has_sequences || experts_.may_replay();
  if (!shape.is_decode() || !kv_.may_replay() || !experts_answer_in_time) return enqueue(shape, slice);
  watch_for_hang(true);
  recorder_.replay(graph_key(shape) | static_cast<int>(kv_.shares()) << 26, [&] {
    watch_for_hang(backend_.recording());  // A back end that records nothing runs the step in here.
    enqueue(shape);
  });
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

ExpertStep StepRunner::expert_step(std::span<const Chunk> chunks, const StepShape& shape, const Slice* slice) const {
  ExpertStep step{.number = step_,
                  .decodes = shape.is_decode(),
                  .rehearses = shape.rehearses,
                  .rows = shape.rows,
                  .rows_per_sequence = std::max(shape.rows_per_sequence, 1)};
  if (slice != nullptr) {
    step.first_visit = slice->plan.first_visit();
    step.end_visit = slice->plan.end_visit();
  }
  for (const Chunk& chunk : chunks) {
    const auto tokens = static_cast<int>(chunk.tokens.size());
    step.tokens += tokens;
    step.last_tokens +=
        model_.shape().ends_with_experts && !shape.hidden ? static_cast<int>(chunk.draws.size()) : tokens;
    step.keys += (chunk.first_position + tokens / 2.0) * tokens / shape.rows;
  }
  return step;
}

StepResult StepRunner::execute(std::span<const Chunk> chunks, const StepShape& shape, Slice* slice) {
  activations_ = slice != nullptr ? &memory_.of_pass : &memory_.of_steps;
  StepResult result{.first_rows = stage(chunks, shape, slice == nullptr || slice->plan.is_first()),
                    .decoded = shape.is_decode()};
  std::vector<KvView::Sequence> sequences;
  sequences.reserve(chunks.size());
  for (const Chunk& chunk : chunks) {
    sequences.push_back({chunk.slot, chunk.blocks, chunk.first_position, static_cast<int>(chunk.tokens.size())});
  }

  const bool has_decoded_rows = std::ranges::any_of(chunks, &Chunk::decodes);
  backend_.announce(shape.is_decode()  ? Decoding::kAllRows
                    : has_decoded_rows ? Decoding::kSomeRows
                                       : Decoding::kNoRows);
  const int64_t launched = host_time();
  // However the step fails, the device drains while the mailbox is still being answered.
  const std::exception_ptr failure = run_and_synchronize(backend_, [&] {
    kv_.begin({sequences, shape.kind, shape.rows, step_, slice != nullptr ? slice->plan.reads() : kv_.usual_reads()});
    if (shape.stores_only) return enqueue(shape);
    experts_.begin_step(expert_step(chunks, shape, slice));
    launch(shape, !chunks.empty(), slice);
    const bool has_results = slice == nullptr || slice->completes();
    if (has_results) download_results(chunks, shape, result);
    experts_.launched();
    if (has_results) draw_adjusted(chunks, shape, result);
    // With nothing for the CPU to compute, a core is free to poll, and waking would cost a fast GPU a few percent.
    const bool polls = shape.is_decode() && !experts_.host_mode() && !kv_.shares();
    for (Spin spin; polls && !backend_.idle();) spin.pause();
  });
  watch_for_hang(false);
  const std::exception_ptr wrong_attention = first_failure({[&] { kv_.end(!failure); }});
  const std::exception_ptr wrong_experts = first_failure({[&] {
    if (!shape.stores_only) result.experts = experts_.end_step(!failure && !wrong_attention);
  }});
  const std::exception_ptr wrong = wrong_experts ? wrong_experts : wrong_attention;
  recorder_.collect(launched, !failure && !wrong);
  if (failure || wrong) std::rethrow_exception(wrong ? wrong : failure);
  return result;
}

// The copies overwrite the step's own device memory, since nothing in it outlives a step.
double StepRunner::measure_link() {
  constexpr size_t kPiece = size_t{32} << 20;
  const size_t bytes = std::min(kPiece, device_bytes(model_.shape(), limits_, role_));
  const Buffer source = backend_.allocate_mapped(bytes);
  std::memset(source.get(), 0, bytes);  // Untouched pages would all be one page, read from the cache.
  double best = 0;
  for (int pass = 0; pass < 3; ++pass) {
    constexpr int kCopies = 4;
    const auto start = Clock::now();
    for (int copy = 0; copy < kCopies; ++copy) backend_.upload(device_memory_.get(), source.get(), bytes);
    backend_.synchronize();
    best = std::max(best, static_cast<double>(kCopies * bytes) / seconds_since(start));
  }
  return best;
}

}  // namespace moraine
