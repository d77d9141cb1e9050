#include "tiers/kv_view.h"

#include <utility>

#include "core/check.h"
#include "core/ops/batch_parts.h"

namespace moraine {

KvView::KvView(const DeviceKv& memory, const KvSizes& sizes, DiskQueue& disk, Recorder& recorder,
               HostAttention* host_attention)
    : backend_(memory.backend()),
      format_(memory.format()),
      memory_(memory),
      recorder_(recorder),
      host_attention_(host_attention),
      sizes_(sizes),
      primary_(sizes.primary_tier()),
      has_link_(backend_.info().kind != DeviceKind::kCpu),
      slots_(sizes.slots),
      stride_(format_.blocks_for(sizes.context)),
      ring_slices_(KvSizes::ring_slices(format_)),
      table_(backend_.allocate(sizes.table_bytes(format_, slots_ + 1))),
      mirror_(backend_.allocate_mapped(sizes.table_bytes(format_, slots_ + 1))),
      ring_(backend_.allocate(ring_slices_ * format_.largest_slice())),
      stream_(backend_, format_, disk) {
  for (int block = 0; block < stride_; ++block) row(mirror_.get(), slots_)[block] = ring_slot(block);
  backend_.upload(table_.get(), mirror_.get(), sizes.table_bytes(format_, slots_ + 1));
  backend_.synchronize();
  if (format_.state().has_windows()) map_windows();
}

void KvView::map_windows() {
  std::vector<std::byte*> table;
  table.reserve(sizes_.window_table_bytes(format_) / sizeof(std::byte*));
  for (int slot = 0; slot < slots_; ++slot) {
    for (int block = 0; block < ceil_div(sizes_.context, +StateFormat::kBlockTokens); ++block) {
      table.push_back(memory_.window_address(slot, block));
    }
  }
  window_table_ = backend_.allocate(sizes_.window_table_bytes(format_));
  backend_.upload(window_table_.get(), static_cast<void*>(table.data()), sizes_.window_table_bytes(format_));
  backend_.synchronize();
}

void KvView::begin(const StepInfo& step) {
  reads_ = step.reads;
  reads_done_ = 0;
  const int cpu_blocks = share_with_cpu(step);
  const bool decodes_alone = step.sequences.size() == 1 && step.kind == StepKind::kDecode;
  host_in_place_ = decodes_alone && (memory_.host_is_mapped() || shares());
  for (const Sequence& sequence : step.sequences) {
    publish(sequence);
    count_reads(sequence, step.kind, cpu_blocks);
    if (std::ranges::all_of(sequence.blocks, [&](Place place) { return in_place(place); })) continue;
    spilled_ = sequence.blocks;
    spilled_slot_ = sequence.slot;
    std::vector<SliceStream::Source> on_disk;
    for (int index = 0; index < std::ssize(spilled_); ++index) {
      if (spilled_[index].tier == kDiskTier) on_disk.push_back({index, spilled_[index].slot});
    }
    recorder_.on_host(Activity::kKvDisk, Span::kNoLayer, [&] { stream_.start(std::move(on_disk), reads_); });
  }
}

// Returns how many blocks the CPU takes. With blocks on disk, the disk sets the speed, and nothing is shared.
int KvView::share_with_cpu(const StepInfo& step) {
  if (host_attention_ == nullptr || step.sequences.size() != 1 || step.kind != StepKind::kDecode) return 0;
  const Sequence& sequence = step.sequences.front();
  if (std::ranges::count(sequence.blocks, kDiskTier, &Place::tier) > 0) return 0;
  return host_attention_->begin({sequence.blocks, sequence.first_position, sequence.tokens, step.rows}, step.number);
}

void KvView::count_reads(const Sequence& sequence, StepKind kind, int cpu_blocks) {
  ByTier<uint64_t> bytes{};
  size_t streamed = 0;
  for (const KvRead& read : reads_) streamed += format_.slice_bytes(read.cache);
  const size_t needed =
      kind == StepKind::kDecode ? format_.bytes_needed(std::ssize(sequence.blocks) * format_.tokens()) : streamed;
  for (const Place place : sequence.blocks) bytes[place.tier] += in_place(place) ? needed : streamed;
  const uint64_t by_cpu = cpu_blocks * format_.shareable_bytes();
  recorder_.count(kCpuKvBytes, by_cpu);
  bytes[kHostTier] -= by_cpu;
  // A GPU with no VRAM tier has the host's as its primary one, and still reads that over PCIe.
  if (primary_ == kDeviceTier || !has_link_) recorder_.count(kPrimaryKvBytes, std::exchange(bytes[primary_], 0));
  recorder_.count(in_place({kHostTier}) ? kInPlaceKvBytes : kStagedKvBytes, bytes[kHostTier]);
  recorder_.count(kStreamedKvBytes, bytes[kDiskTier]);
}

void KvView::publish(const Sequence& sequence) {
  std::byte** mirrored = row(mirror_.get(), sequence.slot);
  size_t first = sequence.blocks.size();
  size_t last = 0;
  for (size_t index = 0; index < sequence.blocks.size(); ++index) {
    if (sequence.blocks[index].tier == kDiskTier) continue;
    std::byte* address = memory_.address(sequence.blocks[index]);
    if (mirrored[index] == address) continue;
    mirrored[index] = address;
    first = std::min(first, index);
    last = index + 1;
  }
  if (first >= last) return;
  backend_.upload(static_cast<void*>(row(table_.get(), sequence.slot) + first), static_cast<void*>(mirrored + first),
                  sizeof(std::byte*) * (last - first));
}

void KvView::pretend(int tokens) {
  backend_.clear(ring_.get(), ring_slices_ * format_.largest_slice());
  pretended_ = backend_.allocate_mapped(2 * sizeof(int32_t));
  std::ranges::copy(std::array{std::clamp(tokens, 1, sizes_.context) - 1, 0},
                    reinterpret_cast<int32_t*>(pretended_.get()));
}

void KvView::end(bool succeeded) {
  if (stages()) stream_.stop();
  spilled_ = {};
  pretended_.reset();
  // After a failure a change may not have reached the device, so the mirror is cleared and every entry is sent again.
  if (!succeeded) std::fill(row(mirror_.get(), 0), row(mirror_.get(), slots_), nullptr);
  if (host_attention_ != nullptr) host_attention_->end(succeeded);
}

void KvView::store(const Batch& batch, int layer, const Qkv& qkv) {
  backend_.run(ops::RotateAndStore{batch, qkv, format_.layout(layer), table()});
}

void KvView::attend(const Batch& batch, int layer, Attention attention, bool merge) {
  read(batch, layer, [&](const Batch& rows, const KvLayout& layout, const KvRun& run, bool follows) {
    attention.layout = layout;
    if (shares() && reads_[reads_done_ - 1].shareable_products > 0) {
      return host_attention_->attend(rows, static_cast<int>(reads_done_) - 1, attention, merge);
    }
    if (recent_keys_ > 0) {
      backend_.run(ops::Attend{rows, attention, {run.table, 0, layout.block_tokens}, merge});
      attention.sinks = nullptr;
      attention.window = recent_keys_;
      return backend_.run(ops::Attend{rows, attention, {run.table, layout.block_tokens, run.end}, true});
    }
    backend_.run(ops::Attend{rows, attention, run, merge || follows});
    attention.sinks = nullptr;
  });
}

void KvView::select(const Batch& batch, int layer, IndexerTopK selection) {
  read(batch, layer, [&](const Batch& rows, const KvLayout& layout, const KvRun& run, bool follows) {
    selection.layout = layout;
    backend_.run(ops::SelectTopK{rows, selection, run, follows});
  });
}

void KvView::read(const Batch& batch, int layer, const RunReader& reader) {
  if (!spilled_.empty() || shares()) {
    MORAINE_CHECK(reads_done_ < reads_.size() && reads_[reads_done_].cache == layer,
                  "a step's read {} is of cache {}, which the model did not declare", reads_done_, layer);
    ++reads_done_;
  }
  const auto read_all = [&] {
    if (const auto* row = reinterpret_cast<const int32_t*>(pretended_.get())) {
      read_ring({.rows = 1, .step = batch.step, .positions = row, .slots = row + 1}, layer, reader,
                {.end = stride_ * format_.layout(layer).block_tokens});
    } else if (stages()) {
      read_runs(batch, layer, reader);
    } else {
      const KvLayout& layout = format_.layout(layer);
      reader(batch, layout, {table(), 0, stride_ * layout.block_tokens}, false);
    }
  };
  recorder_.on_device(Activity::kAttention, Span::kNoLayer, std::cref(read_all));
}

// Walks a spilled sequence's blocks in order, as runs that are either all read in place or all staged. A staged run is
// at most the ring's length. Every run after the first merges into the result of those before it.
void KvView::read_runs(const Batch& batch, int layer, const RunReader& reader) {
  const KvLayout& layout = format_.layout(layer);
  // In a pass, the blocks of later chunks are not written yet.
  const Segment* last = batch.is_decode() ? nullptr : &batch.segments.back();
  const int blocks =
      last == nullptr ? static_cast<int>(spilled_.size()) : format_.blocks_for(last->first_position + last->count);
  for (int begin = 0, end = 0; begin < blocks; begin = end) {
    const bool direct = in_place(spilled_[begin]);
    while (end < blocks && in_place(spilled_[end]) == direct && (direct || end - begin < ring_slices_)) ++end;
    const KvRun run{.table = table(),
                    .begin = begin * layout.block_tokens,
                    .end = end * layout.block_tokens,
                    .resumes = begin > 0,
                    .goes_on = end < blocks};
    if (direct) {
      reader(batch, layout, run, run.resumes);
      continue;
    }
    const bool streamed = stage(layer, begin, end);
    read_ring(batch, layer, reader, run);
    if (streamed) recycle_stream();
  }
}

// Copies one layer's slices of the blocks [begin, end) to the ring, and returns whether any came from disk. The queue
// is in order, so the ring is free again by the time that these copies run.
bool KvView::stage(int layer, int begin, int end) {
  bool streamed = false;
  recorder_.on_device(Activity::kKvCopy, Span::kNoLayer, [&] {
    const int64_t start = host_time();
    for (int first = begin, last = begin; first < end; first = last) {
      const Tier tier = spilled_[first].tier;
      while (last < end && spilled_[last].tier == tier) ++last;
      tier == kDiskTier ? stage_from_disk(layer, first, last) : stage_from_host(layer, first, last);
      streamed |= tier == kDiskTier;
    }
    if (streamed) recorder_.add({Activity::kKvDisk, false, Span::kNoLayer, start, host_time()});
  });
  return streamed;
}

// Both rings have one stride, so slices go in one copy until either wraps.
void KvView::stage_from_disk(int layer, int begin, int end) {
  const size_t stride = format_.largest_slice();
  const std::byte* from = stream_.next();
  for (int first = begin, index = begin + 1; index <= end; ++index) {
    const std::byte* next = index < end ? stream_.next() : nullptr;
    const bool is_adjacent = next == from + (index - first) * stride && index % ring_slices_ != 0;
    if (is_adjacent && format_.slice_bytes(layer) == stride) continue;
    backend_.upload(ring_slot(first), from, (index - 1 - first) * stride + format_.layout(layer).slice_bytes());
    first = index;
    from = next;
  }
}

// A slice is too short for a copy of its own to fill PCIe, so a kernel gathers all that are pinned.
void KvView::stage_from_host(int layer, int begin, int end) {
  const KvLayout& layout = format_.layout(layer);
  if (memory_.host_is_mapped()) {
    return backend_.run(ops::StageSlices{.ring = ring_.get(),
                                         .places = ring_slices_,
                                         .stride = format_.largest_slice(),
                                         .blocks = row(table_.get(), spilled_slot_),
                                         .begin = begin,
                                         .end = end,
                                         .offset = layout.offset,
                                         .bytes = layout.slice_bytes()});
  }
  for (int index = begin; index < end; ++index) {
    backend_.upload(ring_slot(index), memory_.address(spilled_[index]) + layout.offset, layout.slice_bytes());
  }
}

// Reads a run's keys from the ring, in place of its table.
void KvView::read_ring(const Batch& batch, int layer, const RunReader& reader, KvRun run) {
  KvLayout layout = format_.layout(layer);
  layout.offset = 0;
  run.table = {row(table_.get(), slots_), 0};
  reader(batch, layout, run, run.resumes);
}

// The stream's buffers are the source of queued uploads, so the device must drain before the disk may refill them.
void KvView::recycle_stream() {
  backend_.synchronize();
  const int64_t start = host_time();
  stream_.recycle();
  recorder_.add({Activity::kKvDisk, true, Span::kNoLayer, start, host_time()});
}

void KvView::attend_window(const Batch& batch, int window, const Qkv& qkv, Attention attention, bool merge) {
  attention.layout = format_.state().layout(window);
  attention.window = format_.state().window();
  const int blocks = ceil_div(sizes_.context, +StateFormat::kBlockTokens);
  const KvRun run{{reinterpret_cast<std::byte**>(window_table_.get()), blocks}, 0, blocks * StateFormat::kBlockTokens};
  const int stride = batch.is_decode() ? batch.rows : StateFormat::kStride;
  std::vector<Segment> segments;
  for (int first = 0; first < batch.rows; first += stride) {
    const int count = std::min(stride, batch.rows - first);
    const Batch rows = part_of(batch, first, count, segments);
    Qkv stored = qkv;
    Attention part = attention;
    for (Rows* values : {&stored.q, &stored.k, &stored.v, &part.q, &part.out, &part.distance_bias}) {
      *values = part_of(*values, first, count);
    }
    part.log_sum += static_cast<size_t>(first) * attention.heads();
    backend_.run(ops::RotateAndStore{rows, stored, attention.layout, run.table});
    if (part.q.width > 0) backend_.run(ops::Attend{rows, part, run, merge});
  }
}

}  // namespace moraine
