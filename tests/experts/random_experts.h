#pragma once

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>

#include "experts/host/host_store.h"
#include "tests/support/paths.h"

namespace moraine::test {

inline std::string random_bytes(size_t size, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::string bytes(size, 0);
  for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min(sizeof word, size - at));
  }
  return bytes;
}

// Takes a file out of the page cache. False where that cannot be done, as on tmpfs.
inline bool evict(const File& file) {
  fdatasync(file.descriptor());
  posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  return !file.seems_cached(0, file.size());
}

// Experts of random bytes, as awkward as a model can be: in two files that end within a sector, at odd offsets, larger
// in each layer than in the one before, and with a tensor for each expert in every other layer.
class RandomExperts {
 public:
  struct Options {
    int layers = 4;
    int experts = 16;
    uint64_t matrix_bytes = 5000;  // the least
    bool direct = true;
  };

  explicit RandomExperts(Options options) {
    std::array<uint64_t, 2> sizes{};
    for (int l = 0; l < options.layers; ++l) {
      std::array<ExpertLayer::Stack, 3> stacks;
      const int tensors = l % 2 == 0 ? 1 : options.experts;
      for (int m = 0; m < 3; ++m) {
        for (int t = 0; t < tensors; ++t) {
          GgufTensor& tensor = tensors_.emplace_back();
          uint64_t& size = sizes[tensors_.size() % 2];
          tensor.offset = round_up<uint64_t>(size + 1, 8);
          tensor.bytes = (options.matrix_bytes + 1000 * l + 34 * m) * (options.experts / tensors);
          size = tensor.offset + tensor.bytes;
          stacks[m].push_back(&tensor);
        }
      }
      layers.emplace_back(ExpertTable{.count = options.experts}, stacks);
    }
    for (size_t f = 0; f < sizes.size(); ++f) contents_[f] = random_bytes(sizes[f], f);
    restore();
    for (const char* name : kNames) files.emplace_back(folder_.path() / name, options.direct);
    for (size_t t = 0; t < tensors_.size(); ++t) tensors_[t].file = &files[(t + 1) % 2];
  }

  // Writes the files again, in place.
  void restore() const {
    for (size_t f = 0; f < kNames.size(); ++f) folder_.write(kNames[f], contents_[f]);
  }

  bool matches(int layer, int expert, ExpertAddress address) const {
    return std::ranges::equal(layers[layer].extents(expert), std::array{address.gate, address.up, address.down},
                              [&](const ExpertLayer::Extent& extent, const std::byte* matrix) {
                                const std::string& content = contents_[extent.tensor->file == &files[0] ? 0 : 1];
                                const char* expected = &content[extent.tensor->offset + extent.offset];
                                return matrix != nullptr && std::memcmp(matrix, expected, extent.bytes) == 0;
                              });
  }

  // Checks what with_experts() promises, and returns the experts that each call of `use` brought.
  template <class Store>
  std::vector<std::vector<int>> route(Store& store, int layer, const std::vector<int32_t>& routes,
                                      const std::function<void()>& during_use = {},
                                      ExpertOrder order = ExpertOrder::kReadyFirst) const {
    std::vector<std::vector<int>> calls;
    std::vector<int> times(layers[layer].shape.count);
    const auto use = [&](const ExpertAddress* addresses) {
      if (during_use) during_use();
      auto& call = calls.emplace_back();
      for (int e = 0; e < layers[layer].shape.count; ++e) {
        if (addresses[e].gate == nullptr) continue;
        EXPECT_TRUE(matches(layer, e, addresses[e])) << "layer " << layer << ", expert " << e;
        call.push_back(e);
        ++times[e];
      }
    };
    store.with_experts(layer, routes, use, order);
    EXPECT_FALSE(calls.empty());
    for (const int32_t expert : routes) EXPECT_TRUE(expert < 0 || times[expert] == 1) << "expert " << expert;
    return calls;
  }

  // Checks that copy_out() writes the experts, to unaligned addresses, and nothing around them.
  template <class Store>
  void copy(Store& store, int layer, const std::vector<int32_t>& experts) const {
    constexpr std::byte kFence{0x5a};
    std::deque<std::vector<std::byte>> matrices;
    std::vector<HostStore::Copy> copies;
    for (const int expert : experts) {
      const auto room = [&](int m) {
        return &matrices.emplace_back(layers[layer].extents(expert)[m].bytes + 2, kFence)[1];
      };
      copies.push_back({expert, {room(0), room(1), room(2)}});
    }
    store.copy_out(layer, copies);
    for (const auto& [expert, to] : copies) EXPECT_TRUE(matches(layer, expert, {to[0], to[1], to[2]})) << expert;
    for (const auto& matrix : matrices) EXPECT_TRUE(matrix.front() == kFence && matrix.back() == kFence);
  }

  std::vector<ExpertLayer> layers;
  std::deque<File> files;

 private:
  static constexpr std::array kNames{"first.gguf", "second.gguf"};

  TempDir folder_;
  std::array<std::string, 2> contents_;
  std::deque<GgufTensor> tensors_;
};

}  // namespace moraine::test
