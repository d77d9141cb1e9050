#include "engine/schedule/partition_runner.h"

#include <cstring>

#include "core/clock.h"
#include "core/log.h"
#include "core/spin.h"
#include "engine/models/host_weights.h"

namespace moraine {
namespace {

// The bits of a graph's key, above those of Work::graph_key.
constexpr int kSettles = 1 << 25, kSharesAttention = 1 << 26, kTakesShortcut = 1 << 27;

size_t journal_floats(const ModelShape& shape, const OpLimits& limits, bool verifies_drafts) {
  return verifies_drafts ? static_cast<size_t>(shape.journal_width) * limits.sequences : 0;
}

// The bytes for each row of what lives from one layer to the next: the residual, the Carried buffers, and the keys that
// an indexer has selected.
std::array<size_t, 3> lasting_widths(const ModelShape& shape) {
  return {sizeof(float) * shape.residual_width(), sizeof(float) * shape.carried_width(shape.carried.size()),
          sizeof(int32_t) * shape.selected_width()};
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

size_t PartitionRunner::device_bytes(const ModelShape& shape, const OpLimits& limits, bool verifies_drafts) {
  Carver sizes;
  const StepMemory memory(sizes, shape, limits);
  sizes.take<float>(journal_floats(shape, limits, verifies_drafts));
  sizes.take<std::byte>(StepInputs::bytes(shape.table, limits.rows, limits.sequences));
  sizes.take<std::byte>(StepInputs::bytes(shape.table, limits.pass_rows, limits.sequences));
  return sizes.used();
}

size_t PartitionRunner::handover_bytes(const ModelShape& shape, const OpLimits& limits) {
  const auto [residual, carried, selected] = lasting_widths(shape);
  return limits.rows * (residual + carried + selected);
}

PartitionRunner::PartitionRunner(LoadedPartition partition, const Model& model, const OpLimits& limits,
                                 bool verifies_drafts)
    : partition_(std::move(partition)),
      backend_(partition_.backend),
      model_(model),
      limits_(limits),
      journal_floats_(journal_floats(model.shape(), limits, verifies_drafts)),
      device_memory_(backend_.allocate(device_bytes(model.shape(), limits, verifies_drafts))),
      carver_(device_memory_.get()),
      memory_(carver_, model.shape(), limits),
      journal_memory_(carver_.take<float>(journal_floats_)),
      inputs_(carver_.take<std::byte>(StepInputs::bytes(model.shape().table, limits.rows, limits.sequences))),
      pass_inputs_(
          carver_.take<std::byte>(StepInputs::bytes(model.shape().table, limits.pass_rows, limits.sequences))) {
  if (backend_.info().kind == DeviceKind::kCuda) hang_guard_.emplace(kHangTick, kHangTicks, exit_on_hang);
}

std::array<std::span<std::byte>, 3> PartitionRunner::lasting(bool of_pass, int rows) const {
  const Activations& memory = activations(of_pass);
  const auto [residual, carried, selected] = lasting_widths(model_.shape());
  return {{{reinterpret_cast<std::byte*>(memory.residual), rows * residual},
           {reinterpret_cast<std::byte*>(memory.carried), rows * carried},
           {reinterpret_cast<std::byte*>(memory.selected), rows * selected}}};
}

void PartitionRunner::send(std::byte* handover, int rows) const {
  for (const std::span<std::byte> buffer : lasting(/*of_pass=*/false, rows)) {
    if (!buffer.empty()) backend_.download(handover, buffer.data(), buffer.size());
    partition_.recorder.count(kStepBytes, buffer.size());
    handover += buffer.size();
  }
}

void PartitionRunner::receive(const std::byte* handover, int rows) const {
  for (const std::span<std::byte> buffer : lasting(/*of_pass=*/false, rows)) {
    if (!buffer.empty()) backend_.upload(buffer.data(), handover, buffer.size());
    partition_.recorder.count(kStepBytes, buffer.size());
    handover += buffer.size();
  }
}

void PartitionRunner::take_pass_from(const PartitionRunner& earlier, std::span<std::byte> handover, int rows) const {
  const auto from = earlier.lasting(/*of_pass=*/true, rows);
  const auto to = lasting(/*of_pass=*/true, rows);
  for (size_t i = 0; i < from.size(); ++i) {
    for (size_t done = 0; done < from[i].size(); done += handover.size()) {
      const size_t bytes = std::min(handover.size(), from[i].size() - done);
      earlier.backend_.download(handover.data(), &from[i][done], bytes);
      earlier.backend_.synchronize();
      backend_.upload(&to[i][done], handover.data(), bytes);
      backend_.synchronize();
      partition_.recorder.count(kStepBytes, 2 * bytes);
    }
  }
}

Batch PartitionRunner::batch_of(const Work& work, const StepInputs& inputs) {
  return {.rows = work.shape.rows,
          .step = inputs.step,
          .positions = inputs.positions,
          .slots = inputs.slots,
          .kind = work.shape.kind,
          .rows_per_sequence = work.shape.rows_per_sequence,
          .segments = work.segments};
}

// The step's positions are sent again.
void PartitionRunner::settle(const Work& work, std::span<const int> kept) {
  partition_.experts.keep_rows(kept);
  if (partition_.layers.first.state_floats == partition_.layers.end.state_floats) return;

  const StepShape& shape = work.shape;
  const StepInputs on_host(const_cast<std::byte*>(work.inputs), model_.shape().table, shape.rows, shape.outputs);
  const StepInputs inputs(inputs_, model_.shape().table, shape.rows, shape.outputs);
  Recorder& recorder = partition_.recorder;
  const auto enqueue_replay = [&] {
    backend_.upload(inputs.positions, on_host.positions, sizeof(int32_t) * shape.rows);
    recorder.on_device(Activity::kDevice, Span::kNoLayer,
                       [&] { journals_.at(work.graph_key).replay(backend_, batch_of(work, inputs)); });
  };
  const int64_t launched = host_time();
  const std::exception_ptr failure = run_and_synchronize(backend_, [&] {
    recorder.replay(work.graph_key | kSettles, enqueue_replay);
    for (Spin spin; !backend_.idle();) spin.pause();  // It takes less time than waking would.
  });
  recorder.collect(launched, !failure);
  if (failure) std::rethrow_exception(failure);
}

void PartitionRunner::enqueue(const Work& work, const Ending& ending, Slice* slice) {
  std::byte* memory = slice != nullptr ? pass_inputs_ : inputs_;
  const StepInputs inputs(memory, model_.shape().table, work.shape.rows, work.shape.outputs);
  const bool has_table = slice != nullptr && !slice->plan.is_first();
  backend_.upload(memory, work.inputs, has_table ? inputs.bytes_before_tables : inputs.carver.used());
  const auto completes = [&] { return slice == nullptr || slice->completes(); };
  partition_.recorder.on_device(Activity::kDevice, Span::kNoLayer, [&] {
    compute(work, inputs, slice);
    if (ending.sample && completes()) ending.sample(inputs);
  });
  if (ending.download_tokens && completes()) ending.download_tokens();
}

void PartitionRunner::compute(const Work& work, const StepInputs& inputs, Slice* slice) {
  const StepShape& shape = work.shape;
  Batch batch = batch_of(work, inputs);
  batch.is_tentative = shape.verifies_drafts();
  Journal* journal = nullptr;
  if (batch.is_tentative) {
    journal = &journals_.insert_or_assign(work.graph_key, Journal(journal_memory_, journal_floats_)).first->second;
  }

  const Batch outputs{
      .rows = shape.outputs, .step = inputs.step, .positions = inputs.output_positions, .slots = inputs.output_slots};
  const Step step{.backend = backend_,
                  .experts = partition_.experts,
                  .kv = partition_.kv,
                  .recorder = partition_.recorder,
                  .shape = model_.shape(),
                  .memory = activations(slice != nullptr),
                  .batch = batch,
                  .tokens = inputs.tokens,
                  .table_rows = inputs.table_rows,
                  .outputs = shape.is_decode() ? batch : outputs,
                  .output_tokens = inputs.output_tokens,
                  .output_rows = shape.is_decode() ? nullptr : inputs.output_rows,
                  .logits = shape.logits ? work.logits : nullptr,
                  .wants_hidden = shape.hidden,
                  .journal = journal,
                  .earlier = {work.earlier.all, inputs.states, work.earlier.results},
                  .stores_only = shape.stores_only,
                  .chunk_rows = limits_.rows,
                  .layers = partition_.layers,
                  .host_weights = partition_.host_weights};
  slice != nullptr ? run_parts(step, *slice) : model_.forward(step);
}

void PartitionRunner::run_parts(const Step& step, Slice& slice) {
  for (const PassSlice::Part& part : slice.plan.parts()) {
    if (slice.parts_run > 0 && slice.request.is_interrupted) {
      backend_.synchronize();  // What is queued cannot be taken back. Uploads go on meanwhile.
      if (slice.request.on_progress) slice.request.on_progress(slice.plan.parts()[slice.parts_run - 1].done);
      if (slice.request.is_interrupted()) return;
    }
    model_.run_leg(StepPart(step, part.first_row, part.rows), part.leg);
    ++slice.parts_run;
  }
}

// Only CUDA graphs are watched. An eager step may rightly take as long as the CPU and the disk do.
void PartitionRunner::watch_for_hang(bool watched) {
  if (hang_guard_) hang_guard_->watch(watched);
}

void PartitionRunner::launch(const Work& work, const Ending& ending, Slice* slice) {
  const HostWeights* host_weights = partition_.host_weights;
  const bool host_answers_in_time = work.sequences.empty() || (partition_.experts.may_replay() &&
                                                               (host_weights == nullptr || host_weights->may_replay()));
  if (!work.shape.is_decode() || !partition_.kv.may_replay() || !host_answers_in_time) {
    return enqueue(work, ending, slice);
  }
  watch_for_hang(true);
  const int key = work.graph_key | (partition_.kv.shares() ? kSharesAttention : 0) |
                  (partition_.experts.takes_shortcut() ? kTakesShortcut : 0);
  partition_.recorder.replay(key, [&] {
    watch_for_hang(backend_.recording());  // A back end that records nothing runs the step in here.
    enqueue(work, ending, nullptr);
  });
}

// The experts number their visits from this partition's first.
ExpertStep PartitionRunner::expert_step(const Work& work, const Slice* slice) const {
  ExpertStep step = work.experts;
  if (partition_.layers.end.layer < model_.shape().all_layers().end.layer) step.last_tokens = step.tokens;
  if (slice != nullptr) {
    step.first_visit = slice->plan.first_visit() - partition_.layers.first.visit;
    step.end_visit = slice->plan.end_visit() - partition_.layers.first.visit;
  }
  return step;
}

ExpertCounts PartitionRunner::run(const Work& work, const Ending& ending, Slice* slice) {
  const StepShape& shape = work.shape;
  RoutedExperts& experts = partition_.experts;
  KvView& kv = partition_.kv;
  HostWeights* host_weights = partition_.host_weights;
  backend_.announce(work.decoding);
  const int64_t launched = host_time();
  // However the step fails, the device drains while the mailboxes are still being answered.
  const std::exception_ptr failure = run_and_synchronize(backend_, [&] {
    kv.begin({work.sequences, shape.kind, shape.rows, work.experts.number,
              slice != nullptr ? slice->plan.reads() : kv.usual_reads()});
    if (shape.stores_only) return enqueue(work, ending, nullptr);
    experts.begin_step(expert_step(work, slice));
    if (host_weights != nullptr) host_weights->begin(work.experts.number, shape.is_decode(), shape.rows);
    launch(work, ending, slice);
    const bool completes = slice == nullptr || slice->completes();
    if (ending.after_launch && completes) ending.after_launch();
    experts.launched();
    if (ending.after_uploads && completes) ending.after_uploads();
    // With nothing for the CPU to compute, a core is free to poll, and waking would cost a fast GPU a few percent.
    const bool cpu_is_idle = (!experts.host_mode() || experts.takes_shortcut()) && !kv.shares() &&
                             (host_weights == nullptr || !host_weights->uses_cpu());
    for (Spin spin; shape.is_decode() && cpu_is_idle && !backend_.idle();) spin.pause();
  });
  watch_for_hang(false);

  ExpertCounts counts;
  const std::exception_ptr wrong_dense = first_failure({[&] { kv.end(!failure); },
                                                        [&] {
                                                          if (host_weights != nullptr) host_weights->end(!failure);
                                                        }});
  const std::exception_ptr wrong_experts = first_failure({[&] {
    if (!shape.stores_only) counts = experts.end_step(!failure && !wrong_dense);
  }});
  const std::exception_ptr wrong = wrong_experts ? wrong_experts : wrong_dense;
  partition_.recorder.collect(launched, !failure && !wrong);
  if (failure || wrong) std::rethrow_exception(wrong ? wrong : failure);
  return counts;
}

// The copies overwrite the step's own device memory, since nothing in it outlives a step.
double PartitionRunner::measure_link() {
  constexpr size_t kPiece = size_t{32} << 20;
  const size_t bytes = std::min(kPiece, carver_.used());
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
