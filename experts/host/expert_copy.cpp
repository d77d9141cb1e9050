#include "experts/host/expert_copy.h"

#include <oneapi/tbb/parallel_for.h>

#include <cstring>
#include <deque>
#include <map>

#include "core/pages.h"
#include "core/progress.h"
#include "core/units.h"
#include "cpu/threads/numa.h"
#include "io/async/async_io.h"
#include "io/async/pending_read.h"

namespace moraine {
namespace {

// A run of a tensor's matrices in the copy. It is read with the rest of the sectors that it lies in, as direct reads
// require, and in the rare file that leaves its matrices unaligned they are moved apart afterwards.
struct CopiedRun {
  static constexpr uint64_t kAlignment = 16;

  const GgufTensor* tensor;
  uint64_t matrix_bytes;
  uint64_t first;
  uint64_t matrices;
  std::byte* sectors = nullptr;

  uint64_t offset() const { return tensor->offset + first * matrix_bytes; }
  uint64_t bytes() const { return matrices * matrix_bytes; }
  uint64_t as_read(uint64_t matrix) const { return PendingRead::lead(offset()) + matrix * matrix_bytes; }
  uint64_t aligned(uint64_t matrix) const {
    return round_up(as_read(0), kAlignment) + matrix * round_up(matrix_bytes, kAlignment);
  }
  uint64_t room() const { return PendingRead::room(0, aligned(matrices)); }

  void align() const {
    for (uint64_t m = matrices; m-- > 0;) {
      if (aligned(m) != as_read(m)) std::memmove(sectors + aligned(m), sectors + as_read(m), matrix_bytes);
    }
  }
};

std::vector<CopiedRun> list_runs(std::span<const ExpertLayer> layers, const OmittedExperts& omitted) {
  std::vector<CopiedRun> runs;
  for (size_t l = 0; l < layers.size(); ++l) {
    for (const ExpertLayer::Stack& stack : layers[l].stacks) {
      for (int expert = 0; !stack.empty() && expert < layers[l].shape.count; ++expert) {
        if (!omitted.empty() && std::ranges::binary_search(omitted[l], expert)) continue;
        const bool stacked = stack.size() == 1;
        const GgufTensor* tensor = stack[stacked ? 0 : expert];
        const uint64_t index = stacked ? expert : 0;
        if (runs.empty() || runs.back().tensor != tensor || runs.back().first + runs.back().matrices != index) {
          runs.push_back({tensor, tensor->bytes / (stacked ? layers[l].shape.count : 1), index, 0});
        }
        ++runs.back().matrices;
      }
    }
  }
  return runs;
}

uint64_t room_for(std::span<const CopiedRun> runs) {
  uint64_t total = 0;
  for (const CopiedRun& run : runs) total += run.room();
  return total;
}

std::vector<Matrix> matrices_of(std::span<const ExpertLayer> layers,
                                std::span<const std::vector<ExpertAddress>> tables) {
  std::vector<Matrix> matrices;
  for (size_t l = 0; l < layers.size(); ++l) {
    const ExpertTable& shape = layers[l].shape;
    for (const auto& [gate, up, down] : tables[l]) {
      if (gate == nullptr) continue;
      matrices.push_back({gate, shape.gate_type, shape.hidden, shape.width});
      if (shape.activation.has_up()) matrices.push_back({up, shape.up_type, shape.hidden, shape.width});
      matrices.push_back({down, shape.down_type, shape.width, shape.hidden});
    }
  }
  return matrices;
}

// One read: at most 4 MiB of a tensor.
struct Piece {
  const File* file;
  uint64_t offset;
  uint64_t bytes;
  std::byte* sectors;
  bool cached;  // whether it seems to be in the page cache
};

void cut(const CopiedRun& copied, std::vector<Piece>& pieces) {
  constexpr uint64_t kPieceBytes = 4 * kMiB;
  const GgufTensor& tensor = *copied.tensor;
  std::byte* sectors = copied.sectors;
  for (uint64_t offset = copied.offset(), end = offset + copied.bytes(); offset < end; sectors += kPieceBytes) {
    const uint64_t bytes = std::min(end - offset, kPieceBytes - PendingRead::lead(offset));
    pieces.push_back({tensor.file, offset, bytes, sectors, tensor.file->seems_cached(offset, bytes)});
    offset += bytes;
  }
}

// Every core takes part, since on a single core copying from the page cache and clearing fresh pages are slower than a
// fast disk.
void read_pieces(std::span<const Piece> pieces) {
  constexpr int kDepth = 32;
  const int workers = tbb::this_task_arena::max_concurrency();
  const size_t depth_each = std::max(kDepth / workers, 1);
  const auto queue = make_io_queue("auto");
  std::atomic<size_t> next = 0;
  tbb::parallel_for(0, workers, [&](int) {
    std::deque<PendingRead> reads;
    const auto drain_to = [&](size_t depth) {
      for (; reads.size() > depth; reads.pop_front()) LoadProgress::advance(reads.front().get().size());
    };
    for (size_t p = next++; p < pieces.size() && !tbb::is_current_task_group_canceling(); p = next++) {
      const auto [file, offset, bytes, sectors, cached] = pieces[p];
      if (cached) {
        file->read(offset, {sectors + PendingRead::lead(offset), bytes});
        LoadProgress::advance(bytes);
      } else {
        // Touches the pages here. Otherwise the I/O queue's one thread would take all the page faults.
        for (uint64_t at = 0; at < bytes; at += File::kDirectAlignment) sectors[at] = {};
        reads.emplace_back(*queue, *file, offset, bytes, sectors);
        drain_to(depth_each);
      }
    }
    drain_to(0);
  });
}

}  // namespace

// Each omitted matrix may cut a run in two, whose ends then take a sector more each.
uint64_t ExpertCopy::bytes_for(std::span<const ExpertLayer> layers, std::span<const int> omitted) {
  uint64_t total = 0;
  for (const ExpertLayer& layer : layers) {
    for (size_t part = 0; part < layer.stacks.size(); ++part) {
      const uint64_t matrices = layer.stacks[part].size() == 1 ? layer.shape.count : 1;
      for (const GgufTensor* tensor : layer.stacks[part])
        total += CopiedRun{tensor, layer.matrix_bytes[part], 0, matrices}.room();
    }
  }
  for (size_t l = 0; l < omitted.size(); ++l) {
    for (const uint64_t bytes : layers[l].matrix_bytes) {
      if (bytes > 0) total = total + omitted[l] * 2 * File::kDirectAlignment - omitted[l] * bytes;
    }
  }
  return total;
}

ExpertCopy::ExpertCopy(std::span<const ExpertLayer> layers, const cpu::Topology* topology, OmittedExperts omitted)
    : first_block_(layers.front().block),
      omitted_(std::move(omitted)),
      bytes_(room_for(list_runs(layers, omitted_))),
      memory_(allocate_pages(bytes_)) {
  std::vector<CopiedRun> runs = list_runs(layers, omitted_);
  std::map<std::pair<const GgufTensor*, uint64_t>, const std::byte*> places;  // by tensor and offset within it
  std::vector<Piece> pieces;
  for (std::byte* next = memory_.get(); CopiedRun & run : runs) {
    run.sectors = std::exchange(next, next + run.room());
    for (uint64_t m = 0; m < run.matrices; ++m) {
      places[{run.tensor, (run.first + m) * run.matrix_bytes}] = run.sectors + run.aligned(m);
    }
    cut(run, pieces);
  }
  addresses_ =
      address_tables(layers, [&](const ExpertLayer::Extent& extent) { return places[{extent.tensor, extent.offset}]; });
  if (topology != nullptr) {
    cpu::spread_rows(*topology, memory(), matrices_of(layers, addresses_));
  }
  read_pieces(pieces);
  for (const CopiedRun& run : runs) {
    run.align();
    LoadProgress::advance(run.room() - run.bytes());
  }
}

}  // namespace moraine
