// Flash attention over MLA's latents in 16-bit integers, of which an instruction multiplies twice as many as of floats.
// A latent serves so many heads that converting it costs little. Each query takes a lane.
//
// A key or a query has two *parts* with scales of their own, since their sizes can be far apart: the latent, which is
// also the value, and the rotary rest. A part is scaled by its length, so by the Cauchy-Schwarz inequality no score
// overflows 32 bits, and a value of typical size keeps about as many bits as f16 gives it. The weights of a *chunk* of
// keys are scaled by their sum, for the same reason. Integer sums are exact and chunks lie at fixed positions, so a
// query's bits depend on no other query.
#include "cpu/simd/softmax.h"

namespace moraine::cpu::MORAINE_ISA {
namespace {

constexpr int kKeys = AttentionTile::kChunkKeys;
// The length to which a part of a key is scaled, and the limits on a query's length or the weights' sum, and on each of
// their values. Rounding adds at most 16 to each, and the products stay below 2^31.
constexpr float kKeyLength = 32700, kMostInAll = 65500, kMostEach = 32700;
constexpr float kTiny = 1e-30F;
constexpr int kPairedValues = 2 * kLanes;              // a vector of pairs holds so many values
constexpr int kMostPairs = kMaxSize / 2 + 2 * kLanes;  // of a key whose parts are both padded
constexpr int kKeyStride = kMostPairs + 16;

// The low 16 bits of each lane hold x * factor, rounded.
MORAINE_INLINE Words to_shorts(Floats x, Floats factor) { return Words(fused(x, factor, splat(kRound))); }

// How a head is cut into parts. Lane i of a part's vector of pairs holds the values i and kLanes + i of its share.
struct Parts {
  explicit Parts(const KvLayout& layout)
      : first{0, layout.latent_values}, size{layout.latent_values, layout.head_size - layout.latent_values} {
    for (int part = 0; part < 2; ++part) first_pair[part + 1] = first_pair[part] + padded(part) / 2;
  }
  int padded(int part) const { return round_up(size[part], kPairedValues); }

  // Copies a head to a row of zeros in which each part has its padded size.
  void pad(float* row, const float* head) const {
    for (int part = 0; part < 2; ++part) {
      __builtin_memcpy(row + 2 * first_pair[part], head + first[part], sizeof(float) * size[part]);
    }
  }

  int first[2];
  int size[2];
  int first_pair[3] = {};
};

// The length of one part of each of kLanes padded rows.
template <class T>
MORAINE_INLINE Floats lengths(const Parts& parts, int part, const T* rows, int stride) {
  Floats squares[kLanes] = {};
  for (int i = 2 * parts.first_pair[part] / kLanes; i < 2 * parts.first_pair[part + 1] / kLanes; ++i) {
    unroll<kLanes>([&](auto row) {
      const Floats values = vector_at(rows + row * stride, i);
      squares[row] = fused(values, values, squares[row]);
    });
  }
  return square_roots(row_sums(squares)) + kTiny;
}

// The kKeys keys from a multiple of kKeys. Those outside the tile's range are zeros.
class Chunk {
 public:
  void load(const AttentionTile& tile, const Parts& parts, int position) {
    const KvLayout& layout = tile.layout;
    const bool in_place = !layout.quantized() && (parts.size[0] | parts.size[1]) % kPairedValues == 0;
    for (int first = 0; first < kKeys; first += kLanes) {
      const int index = position + first;
      if (in_place && index >= tile.begin && index + kLanes <= tile.end) {
        take(parts, first, layout.halves(block_of(tile, index), 0, index), layout.head_size);
      } else {
        take_padded(tile, parts, first, index);
      }
    }
  }

  // The lengths of these rows keep them out of each other's cache sets.
  alignas(kCacheLine) uint32_t keys[kKeys][kKeyStride];
  alignas(kCacheLine) uint32_t values[kKeys / 2][KvLayout::kMaxLatentValues + 16];  // a pair is of two keys
  alignas(kCacheLine) float steps[2][kKeys];                                        // by part

 private:
  [[gnu::noinline]] void take_padded(const AttentionTile& tile, const Parts& parts, int first, int index) {
    const int stride = 2 * parts.first_pair[2];
    float rows[kLanes * 2 * kMostPairs];
    __builtin_memset(rows, 0, sizeof(float) * kLanes * stride);
    for (int key = larger(index, tile.begin); key < smaller(index + kLanes, tile.end); ++key) {
      Floats head[kMaxSize / kLanes];
      widen_keys(head, tile, 0, key, 1);
      parts.pad(rows + (key - index) * stride, reinterpret_cast<const float*>(head));
    }
    take(parts, first, rows, stride);
  }

  // Takes kLanes keys, whose parts are padded.
  template <class T>
  MORAINE_INLINE void take(const Parts& parts, int first, const T* rows, int stride) {
    for (int part = 0; part < 2; ++part) {
      const Floats step = lengths(parts, part, rows, stride) / kKeyLength;
      write(steps[part] + first, step);
      float factors[kLanes];
      write(factors, 1 / step);
      for (int key = 0; key < kLanes; key += 2) {
        const Floats factor[2] = {splat(factors[key]), splat(factors[key + 1])};
        for (int pair = parts.first_pair[part]; pair < parts.first_pair[part + 1]; pair += kLanes) {
          Words shorts[2][2];  // by key and half
          unroll<4>([&](auto i) {
            shorts[i / 2][i % 2] = to_shorts(vector_at(rows + (key + i / 2) * stride + 2 * pair, i % 2), factor[i / 2]);
          });
          unroll<2>([&](auto i) {
            write(keys[first + key + i] + pair, pair_shorts(shorts[i][0], shorts[i][1]));
            if (part == 0)
              write(values[(first + key) / 2] + 2 * pair + i * kLanes, pair_shorts(shorts[0][i], shorts[1][i]));
          });
        }
      }
    }
  }
};

// The running state of up to kVectors * kLanes queries.
template <int kVectors>
class Panel {
 public:
  void start(const AttentionTile& tile, const Parts& parts, int first) {
    first_ = first;
    count_ = smaller(kVectors * kLanes, tile.count - first);
    const int values = tile.layout.latent_values;
    for (int v = 0; v < kVectors; ++v) {
      const auto query = [&](int lane) { return first + smaller(v * kLanes + lane, count_ - 1); };
      for (int lane = 0; lane < kLanes; ++lane) {
        last_key_[v][lane] = smaller(tile.positions[query(lane)], tile.end - 1);
        first_key_[v][lane] = larger(tile.first_keys[query(lane)], tile.begin);
        top_[v][lane] = tile.softmax[query(lane)].top;
        sum_[v][lane] = tile.softmax[query(lane)].sum;
      }
      spread_queries(tile, parts, v, query);
      for (int i = 0; i < values; i += kLanes) {
        Floats square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = read_part(tile.out + query(lane) * values, i, values);
        transpose(square);
        for (int j = 0; j < kLanes; ++j) out_[i + j][v] = square[j];
      }
    }
  }

  // Prefetches `ahead_bytes` from `ahead` along the way.
  void take(const Chunk& chunk, const Parts& parts, int position, const std::byte* ahead, size_t ahead_bytes) {
    for (int key = 0; key < kKeys; key += kRows) {
      for (size_t at = ahead_bytes * key / kKeys; at < ahead_bytes * (key + kRows) / kKeys; at += kCacheLine) {
        __builtin_prefetch(ahead + at, 0, 2);
      }
      score(chunk, parts, key);
    }
    for (int v = 0; v < kVectors; ++v) weigh(chunk, position, v, parts.size[0]);
    for (int col = 0; col < parts.size[0]; col += kRows) mix(chunk, col);
  }

  void write_results(const AttentionTile& tile) const {
    const int values = tile.layout.latent_values;
    for (int v = 0; v < kVectors; ++v) {
      const int first = first_ + v * kLanes;
      const int count = smaller(kLanes, count_ - v * kLanes);
      for (int lane = 0; lane < count; ++lane) tile.softmax[first + lane] = {top_[v][lane], sum_[v][lane]};
      for (int i = 0; i < values; i += kLanes) {
        Floats square[kLanes];
        for (int j = 0; j < kLanes; ++j) square[j] = out_[i + j][v];
        transpose(square);
        for (int lane = 0; lane < count; ++lane)
          write_part(tile.out + (first + lane) * values, i, values, square[lane]);
      }
    }
  }

 private:
  static constexpr int kRows = smaller(kLanes / kVectors, 8);  // keys, or columns of the values, taken at a time
  using Sums = Ints[kRows * kVectors];

  template <class Query>
  void spread_queries(const AttentionTile& tile, const Parts& parts, int v, const Query& query) {
    const int stride = 2 * parts.first_pair[2];
    float rows[kLanes * 2 * kMostPairs];
    __builtin_memset(rows, 0, sizeof(float) * kLanes * stride);
    for (int lane = 0; lane < kLanes; ++lane) parts.pad(rows + lane * stride, tile.queries[query(lane)]);
    for (int part = 0; part < 2; ++part) {
      Floats columns[kMaxSize];
      Floats largest{};
      for (int i = 0; i < parts.padded(part); i += kLanes) {
        Floats square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          square[lane] = read<Floats>(rows + lane * stride + 2 * parts.first_pair[part] + i);
        transpose(square);
        for (int j = 0; j < kLanes; ++j) {
          columns[i + j] = square[j];
          largest = larger(largest, larger(square[j], -square[j]));
        }
      }
      const Floats step = larger(largest / kMostEach, lengths(parts, part, rows, stride) / kMostInAll);
      steps_[part][v] = step * (tile.scale * Softmax::kBitsPerNat);
      const Floats factor = 1 / step;
      for (int pair = 0; pair < parts.padded(part) / 2; ++pair) {
        const Floats* low = columns + pair / kLanes * kPairedValues + pair % kLanes;
        queries_[parts.first_pair[part] + pair][v] =
            pair_shorts(to_shorts(low[0], factor), to_shorts(low[kLanes], factor));
      }
    }
  }

  // Adds the products of the lanes' pairs with each of kRows pairs, `stride` apart.
  MORAINE_INLINE static void multiply(Sums& sums, const Words (&lanes)[kVectors], const uint32_t* pairs, int stride) {
    Words own[kVectors];
    unroll<kVectors>([&](auto v) { own[v] = in_register(lanes[v]); });
    unroll<kRows * kVectors / 2>([&](auto half) {
      constexpr int kFirst = 2 * half, kSecond = kFirst + 1;
      const Words pair = Words{} + pairs[kFirst / kVectors * stride];
      const Words next = kVectors == 2 ? pair : Words{} + pairs[kSecond * stride];
      accumulate_short_products(sums[kFirst], sums[kSecond], {own[0], own[kVectors - 1]}, {pair, next});
    });
  }

  MORAINE_INLINE void score(const Chunk& chunk, const Parts& parts, int key) {
    for (int part = 0; part < 2; ++part) {
      Sums sums = {};
      for (int first = parts.first_pair[part]; first < parts.first_pair[part + 1]; first += kLanes) {
        unroll<kLanes>([&](auto i) { multiply(sums, queries_[first + i], chunk.keys[key] + first + i, kKeyStride); });
      }
      unroll<kRows * kVectors>([&](auto i) {
        Floats& scores = scores_[key + i / kVectors][i % kVectors];
        const Floats step = steps_[part][i % kVectors] * chunk.steps[part][key + i / kVectors];
        scores = fused(to_floats(sums[i]), step, part == 0 ? Floats{} : scores);
      });
    }
  }

  // The online softmax. It leaves the weights, with the keys' scales taken in, as pairs of shorts.
  MORAINE_INLINE void weigh(const Chunk& chunk, int position, int v, int values) {
    Floats largest = splat(kMasked);
    for (int key = 0; key < kKeys; ++key) {
      const Ints seen = (last_key_[v] >= position + key) & (first_key_[v] <= position + key);
      scores_[key][v] = seen != 0 ? scores_[key][v] : splat(kMasked);
      largest = larger(largest, scores_[key][v]);
    }
    const Floats top = larger(top_[v], rounded(largest));
    if (any_lane(top != top_[v])) {
      const Floats kept = power_of_two(top_[v] - top);
      sum_[v] *= kept;
      for (int col = 0; col < values; ++col) out_[col][v] *= kept;
    }
    top_[v] = top;

    Floats all = splat(kTiny);
    Floats peak{};
    for (int key = 0; key < kKeys; ++key) {
      const Floats weight = in_register(weight_of(scores_[key][v], top));
      sum_[v] += weight;
      scores_[key][v] = in_register(weight * chunk.steps[0][key]);
      all += scores_[key][v];
      peak = larger(peak, scores_[key][v]);
    }
    weight_step_[v] = larger(peak * (1 / kMostEach), all * (1 / kMostInAll));
    const Floats factor = 1 / weight_step_[v];
    for (int key = 0; key < kKeys; key += 2) {
      weights_[key / 2][v] = pair_shorts(to_shorts(scores_[key][v], factor), to_shorts(scores_[key + 1][v], factor));
    }
  }

  MORAINE_INLINE void mix(const Chunk& chunk, int col) {
    Sums sums = {};
    const Words(*weights)[kVectors] = weights_;
    asm("" : "+r"(weights));  // Or the compiler would copy all of them to the stack.
    unroll<kKeys / 2>([&](auto pair) { multiply(sums, weights[pair], chunk.values[pair] + col, 1); });
    unroll<kRows * kVectors>([&](auto i) {
      Floats& out = out_[col + i / kVectors][i % kVectors];
      out = fused(to_floats(sums[i]), weight_step_[i % kVectors], out);
    });
  }

  Ints first_key_[kVectors];
  Ints last_key_[kVectors];
  Floats top_[kVectors];
  Floats sum_[kVectors];
  Floats steps_[2][kVectors];  // of each part of the queries, with the scores' scale
  Floats weight_step_[kVectors];
  Floats scores_[kKeys][kVectors];
  Words weights_[kKeys / 2][kVectors];
  Words queries_[kMostPairs][kVectors];
  Floats out_[KvLayout::kMaxLatentValues][kVectors];
  int first_;
  int count_;
};

template <int kVectors, int kPanels>
[[gnu::flatten, gnu::noinline]] void attend_in_panels(const AttentionTile& tile) {
  const KvLayout& layout = tile.layout;
  const Parts parts(layout);
  const int count = ceil_div(tile.count, kVectors * kLanes);
  Panel<kVectors> panels[kPanels];
  for (int i = 0; i < count; ++i) panels[i].start(tile, parts, i * kVectors * kLanes);
  Chunk chunk;
  for (int position = tile.begin / kKeys * kKeys; position < tile.end; position += kKeys) {
    chunk.load(tile, parts, position);
    // Each panel prefetches its share of the next chunk.
    const int next = position + kKeys < tile.end ? position + kKeys : position;
    std::byte* block = block_of(tile, next);
    const auto* ahead = layout.quantized() ? reinterpret_cast<std::byte*>(layout.codes(block, 0, next))
                                           : reinterpret_cast<std::byte*>(layout.halves(block, 0, next));
    const size_t share = layout.slice_bytes() / layout.block_tokens * kKeys / count;
    for (int i = 0; i < count; ++i) panels[i].take(chunk, parts, position, ahead + i * share, share);
  }
  for (int i = 0; i < count; ++i) panels[i].write_results(tile);
}

}  // namespace

void attend_in_shorts(const AttentionTile& tile) {
  if (tile.count <= kLanes) return attend_in_panels<1, 1>(tile);
  attend_in_panels<2, AttentionTile::kMaxQueries / (2 * kLanes)>(tile);
}

}  // namespace moraine::cpu::MORAINE_ISA
