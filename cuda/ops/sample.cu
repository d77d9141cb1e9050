// Sampling, as core/ops/sampling.h defines it. Many blocks find a row's best logit, which is all that a greedy draw
// needs. One block then finds the thresholds of top-k and top-p by radix selection, and draws.
#include "cuda/device/ranks.cuh"

namespace moraine::cuda {
namespace {

using Wide = unsigned long long;  // the 64-bit type of CUDA's intrinsics

constexpr int kMostParts = 64;

// Packs a score and a token so that the largest value has the best score, and the lowest id among equals. Every
// candidate is above zero.
__device__ __forceinline__ Wide candidate(float score, TokenId token) {
  return (Wide{to_rank(score)} << 32) | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ TokenId token_of(Wide best) { return static_cast<TokenId>(~static_cast<uint32_t>(best)); }

// Calls visit(token, logit) for tokens `first`, `first + step` and so on, with several loads in flight.
template <class Visit>
__device__ __forceinline__ void for_logits(const float* row, int width, int first, int step, Visit visit) {
  constexpr int kBatch = 4;
  for (; first < width; first += kBatch * step) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = row[min(first + i * step, width - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < width) visit(first + i * step, values[i]);
    }
  }
}

// Grid: parts of a row, rows. An edit skips a token that is not allowed, so no logit has two writers.
struct AdjustLogits {
  static constexpr int kThreads = 256;
  static constexpr int kTokens = 64 * kThreads;

  ops::AdjustLogits op;

  __device__ void run() const {
    const Adjustment adjustment = op.adjustments[blockIdx.y];
    float* logits = op.logits.row(blockIdx.y);
    for (int64_t i = grid_thread_id(); i < adjustment.edit_count; i += int64_t{gridDim.x} * kThreads) {
      const LogitEdit edit = adjustment.edits[i];
      if (adjustment.allows(edit.token)) logits[edit.token] = edit.apply(logits[edit.token]);
    }
    if (adjustment.allowed == nullptr) return;

    // The mask crosses PCIe in one round trip.
    auto& words = block_shared<uint64_t[kThreads]>();
    const int first = static_cast<int>(blockIdx.x) * kTokens;
    if (first + 64 * thread_id() < op.logits.width) words[thread_id()] = adjustment.allowed[grid_thread_id()];
    __syncthreads();
    for (int i = thread_id(); i < min(kTokens, op.logits.width - first); i += kThreads) {
      if (!Adjustment{.allowed = words}.allows(i)) logits[first + i] = -INFINITY;
    }
  }
};

// Grid: parts of a row, rows.
struct FindBest {
  static constexpr int kThreads = 256;

  Wide* parts;  // [rows][gridDim.x]
  Rows logits;

  __device__ void run() const {
    Wide best = 0;
    for_logits(logits.row(blockIdx.y), logits.width, static_cast<int>(grid_thread_id()),
               static_cast<int>(gridDim.x) * kThreads,
               [&](TokenId token, float logit) { best = Max{}(best, candidate(logit, token)); });
    best = block_reduce(best, Max{});
    if (thread_id() == 0) parts[blockIdx.y * gridDim.x + blockIdx.x] = best;
  }
};

// A histogram for radix selection: the total weight of the logits, by one digit of their ranks. Weights are integers,
// so their sums do not depend on the threads' order.
struct Histogram {
  static constexpr int kBits = 11;
  static constexpr int kBins = 1 << kBits;
  static constexpr int kRun = 32;

  // In two words, since shared memory has no native 64-bit addition.
  uint32_t low[kBins];
  uint32_t high[kBins];
  Wide runs[kBins / kRun];
  Wide wanted;
  uint32_t prefix;

  __device__ __forceinline__ Wide at(int bin) const { return (Wide{high[bin]} << 32) | low[bin]; }

  __device__ __forceinline__ void add(uint32_t bin, Wide weight) {
    const auto bottom = static_cast<uint32_t>(weight);
    const bool carries = bottom != 0 && atomicAdd(&low[bin], bottom) > ~bottom;
    if (const uint32_t top = static_cast<uint32_t>(weight >> 32) + (carries ? 1 : 0); top != 0)
      atomicAdd(&high[bin], top);
  }

  // Finds the bin in which the weight from the top reaches `wanted`, and takes the weight above it from `wanted`.
  __device__ __forceinline__ uint32_t descend() {
    Wide left = wanted;
    int run = kBins / kRun - 1;
    for (; run > 0 && runs[run] < left; --run) left -= runs[run];
    int bin = run * kRun + kRun - 1;
    for (; bin > run * kRun && at(bin) < left; --bin) left -= at(bin);
    wanted = left;
    return bin;
  }
};

// The logits of a row that may be among its top-k, in any order.
struct Shortlist {
  static constexpr int kRoom = 2048;

  TokenId tokens[kRoom];
  float logits[kRoom];
  int count;  // more than kRoom if the list is of no use
};

// A block takes a row.
struct DrawTokens {
  static constexpr int kThreads = 768;  // With more, each would have too few registers.

  TokenId* tokens;
  Rows logits;
  const Draw* draws;
  const Wide* parts;
  int part_count;

  template <class Visit>
  __device__ __forceinline__ void for_kept(float floor, Visit visit) const {
    const auto offer = [&](TokenId token, float logit) {
      if (logit >= floor) visit(token, logit);
    };
    const auto& list = block_shared<Shortlist>();
    if (list.count > Shortlist::kRoom)
      return for_logits(logits.row(blockIdx.x), logits.width, unhoisted(thread_id()), kThreads, offer);
    for (int i = thread_id(); i < list.count; i += kThreads) offer(list.tokens[i], list.logits[i]);
  }

  // The k-th best of the parts' best logits is no better than the row's k-th best. Few logits reach it, so one pass
  // over the row lists them, and all later passes read only the list.
  __device__ __forceinline__ void make_shortlist(int top_k) const {
    auto& list = block_shared<Shortlist>();
    const bool is_bounded = top_k > 0 && top_k <= part_count;
    if (thread_id() == 0) list.count = is_bounded ? 0 : Shortlist::kRoom + 1;
    const Wide* best = parts + blockIdx.x * part_count;
    int better = 0;
    for (int i = 0; thread_id() < part_count && i < part_count; ++i)
      better += static_cast<int>(best[i] > best[thread_id()]);
    const Wide bound = block_reduce(thread_id() < part_count && better == top_k - 1 ? best[thread_id()] : 0, Max{});
    if (!is_bounded) return;

    const float floor = from_rank(static_cast<uint32_t>(bound >> 32));
    for_logits(logits.row(blockIdx.x), logits.width, thread_id(), kThreads, [&](TokenId token, float logit) {
      if (!(logit >= floor) || logit == -INFINITY) return;
      if (const int place = atomicAdd(&list.count, 1); place < Shortlist::kRoom) {
        list.tokens[place] = token;
        list.logits[place] = logit;
      }
    });
    __syncthreads();
  }

  // Weighted radix selection. Takes the logits from `floor` up in descending order until their weight reaches
  // target(total weight), and returns the last one taken. Top-k gives each logit the weight 1, and top-p its
  // probability in fixed point. Each of three passes fixes 11 more bits of the answer's rank, from the top.
  template <class Weight, class Target>
  __device__ __forceinline__ float select(float floor, Weight weight, Target target) const {
    auto& histogram = block_shared<Histogram>();
    uint32_t prefix = 0;
#pragma unroll 1
    for (int unknown = 32; unknown > 0; unknown -= Histogram::kBits) {
      const int shift = max(unknown - Histogram::kBits, 0);
      for (int bin = thread_id(); bin < Histogram::kBins; bin += kThreads) histogram.low[bin] = histogram.high[bin] = 0;
      __syncthreads();
      for_kept(floor, [&](TokenId, float logit) {
        const Wide rest = to_rank(logit) ^ prefix;
        if ((rest >> unknown) == 0) histogram.add(static_cast<uint32_t>(rest >> shift), weight(logit));
      });
      __syncthreads();
      Wide run = 0;
      if (thread_id() < Histogram::kBins / Histogram::kRun) {
        // Each lane starts at a different bank.
        for (int i = 0; i < Histogram::kRun; ++i) {
          run += histogram.at(thread_id() * Histogram::kRun + (thread_id() + i) % Histogram::kRun);
        }
        histogram.runs[thread_id()] = run;
      }
      const Wide total = block_reduce(run, Sum{});
      if (thread_id() == 0) {
        if (unknown == 32) {
          const Wide wanted = target(total);
          histogram.wanted = wanted > total ? total : wanted > 0 ? wanted : 1;
        }
        histogram.prefix = prefix | (histogram.descend() << shift);
      }
      __syncthreads();
      prefix = histogram.prefix;
    }
    return from_rank(prefix);
  }

  __device__ void run() const {
    const Draw draw = draws[blockIdx.x];
    Wide chosen = block_reduce(thread_id() < part_count ? parts[blockIdx.x * part_count + thread_id()] : 0, Max{});
    const float best = from_rank(static_cast<uint32_t>(chosen >> 32));

    if (draw.temperature > 0 && fabsf(best) != INFINITY) {
      const auto scaled = [&](float logit) { return (logit - best) / draw.temperature; };
      make_shortlist(draw.top_k);
      float floor = -0x1.fffffep127F;
      if (draw.top_k > 0 && draw.top_k < logits.width) {
        floor = select(floor, [](float) { return Wide{1}; }, [&](Wide) { return static_cast<Wide>(draw.top_k); });
      }
      if (draw.top_p < 1) {
        floor = select(
            floor, [&](float logit) { return static_cast<Wide>(expf(scaled(logit)) * 0x1p40F); },
            [&](Wide total) { return static_cast<Wide>(ceil(fmaxf(draw.top_p, 0) * static_cast<double>(total))); });
      }
      if (draw.min_p > 0) floor = fmaxf(floor, best + logf(fminf(draw.min_p, 1)) * draw.temperature);

      Wide drawn = 0;
      for_kept(floor, [&](TokenId token, float logit) {
        drawn = Max{}(drawn, candidate(scaled(logit) + gumbel(draw.key, token), token));
      });
      drawn = block_reduce(drawn, Max{});
      if (drawn != 0) chosen = drawn;
    }
    if (thread_id() == 0) tokens[blockIdx.x] = token_of(chosen);
  }
};

// A block takes a row.
struct Likelihood {
  static constexpr int kThreads = 1024;

  ops::Likelihood op;

  __device__ void run() const {
    const float* logits = op.logits.row(blockIdx.x);
    const float own = logits[op.tokens[blockIdx.x]];
    float rise = 0;  // from the token's logit to the largest
    for (int i = thread_id(); i < op.logits.width; i += block_threads()) rise = fmaxf(rise, logits[i] - own);
    rise = block_reduce(rise, Max{});
    float sum = 0;
    for (int i = thread_id(); i < op.logits.width; i += block_threads()) sum += expf(logits[i] - own - rise);
    sum = block_reduce(sum, Sum{});
    if (thread_id() == 0) op.out[blockIdx.x] = expf(-rise) / sum;
  }
};

}  // namespace

void enqueue(const Queue& queue, const ops::Likelihood& op) {
  launch(queue, Likelihood{op}, op.logits.count, threads_for(op.logits.width, Likelihood::kThreads));
}

void enqueue(const Queue& queue, const ops::AdjustLogits& op) {
  launch(queue, AdjustLogits{op}, dim3(ceil_div(op.logits.width, +AdjustLogits::kTokens), op.logits.count));
}

void enqueue(const Queue& queue, const ops::Sample& op) {
  const int part_count = std::min(kMostParts, ceil_div(op.logits.width, 4 * FindBest::kThreads));
  Scratch scratch = queue.scratch;
  Wide* parts = scratch.take<Wide>(static_cast<size_t>(op.logits.count) * part_count);
  launch(queue, FindBest{parts, op.logits}, dim3(part_count, op.logits.count));
  launch(queue, DrawTokens{op.tokens, op.logits, op.draws, parts, part_count}, op.logits.count);
}

size_t sample_scratch(const OpLimits& limits) { return sizeof(Wide) * kMostParts * limits.sequences; }

}  // namespace moraine::cuda
