// The ops that treat each row by itself.
#include "cuda/device/norm.cuh"
#include "cuda/device/weights.cuh"

namespace moraine::cuda {
namespace {

// A block takes a row.
struct Embed {
  static constexpr int kThreads = 256;

  Rows out;
  Matrix table;
  const TokenId* tokens;
  float scale;

  __device__ void run() const {
    const TokenId wanted = tokens == nullptr ? static_cast<TokenId>(blockIdx.x) : tokens[blockIdx.x];
    const TokenId token = min(max(wanted, 0), table.rows - 1);  // A stray read would end the process.
    float* row = out.row(blockIdx.x);
    for (int first = 16 * thread_id(); first < table.cols; first += 16 * block_threads()) {
      const Sixteen decoded = decode_sixteen(table, token, first);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (first + i < table.cols) row[first + i] = scale * decoded.values[i];
      }
    }
  }
};

// A block takes a row.
struct Gather {
  static constexpr int kThreads = 1024;

  Rows out;
  Rows x;
  const int32_t* indices;

  __device__ void run() const {
    const float* source = x.row(indices[blockIdx.x]);
    for (int col = thread_id(); col < out.width; col += block_threads()) out.row(blockIdx.x)[col] = source[col];
  }
};

// A block takes a row, or with kShort a warp does.
template <bool kShort>
struct RmsNorm {
  static constexpr int kThreads = kShort ? 256 : 1024;

  Norm norm;

  __device__ void run() const {
    if constexpr (kShort) {
      const int64_t row = grid_thread_id() / kWarp;
      if (row < norm.op.x.count) norm.write(row, norm.warp_scale(row), lane_id(), kWarp);
    } else {
      norm.run_row(blockIdx.x);
    }
  }
};

// A warp takes a row, which is as short as one head.
struct LayerNorm {
  static constexpr int kThreads = 128;

  ops::LayerNorm op;

  __device__ void run() const {
    const int64_t row = grid_thread_id() / kWarp;
    if (row >= op.x.count) return;
    float* x = op.x.row(row);
    const auto width = static_cast<float>(op.x.width);
    float sum = 0;
    for (int col = lane_id(); col < op.x.width; col += kWarp) sum += x[col];
    const float mean = warp_reduce<kWarp>(sum, Sum{}) / width;
    float squares = 0;
    for (int col = lane_id(); col < op.x.width; col += kWarp) squares += (x[col] - mean) * (x[col] - mean);
    const float inverse = rsqrtf(warp_reduce<kWarp>(squares, Sum{}) / width + op.epsilon);
    for (int col = lane_id(); col < op.x.width; col += kWarp)
      x[col] = (x[col] - mean) * inverse * op.weight[col] + op.bias[col];
  }
};

struct Activate {
  static constexpr int kThreads = 256;

  float* gate;
  const float* up;
  int64_t count;
  Activation activation;

  __device__ void run() const {
    if (const int64_t i = grid_thread_id(); i < count) gate[i] = activation(gate[i], up == nullptr ? 1 : up[i]);
  }
};

struct ApplyGates {
  static constexpr int kThreads = 256;

  float* x;
  const float* gates;
  int64_t count;
  int sharing;  // values for each gate

  __device__ void run() const {
    if (const int64_t i = grid_thread_id(); i < count) x[i] *= sigmoid(gates[sharing == 1 ? i : i / sharing]);
  }
};

struct SoftCap {
  static constexpr int kThreads = 256;

  float* x;
  int64_t count;
  float cap;

  __device__ void run() const {
    if (const int64_t i = grid_thread_id(); i < count) x[i] = soft_cap(x[i], cap);
  }
};

struct MixMessage {
  static constexpr int kThreads = 256;

  ops::MixMessage op;
  int64_t count;

  __device__ void run() const {
    const int64_t i = grid_thread_id();
    if (i >= count) return;
    op.x.data[i] = (1 - tanhf(op.forget.data[i])) * op.x.data[i] + tanhf(op.gain.data[i]) * op.message.data[i];
  }
};

// Grid: rows, columns.
struct AddScaled {
  static constexpr int kThreads = 256;

  ops::AddScaled op;

  __device__ void run() const {
    const int row = static_cast<int>(blockIdx.x);
    const int col = static_cast<int>(blockIdx.y) * block_threads() + thread_id();
    if (col >= op.width) return;
    float& out = op.to(row)[col];
    out = (op.keep == 0 ? 0 : op.keep * out) + op.scale * op.from(row)[col];
  }
};

// A warp takes a head.
struct ClipHeads {
  static constexpr int kThreads = 128;

  ops::ClipHeads op;
  int heads;  // in a row

  __device__ void run() const {
    const auto head = static_cast<int>(grid_thread_id() / kWarp);
    if (head >= op.x.count * heads) return;
    float* x = op.x.data + int64_t{head} * op.size;
    const auto weighted = [&](int col) {
      return op.weights == nullptr ? x[col] : x[col] * op.weights[head % heads * op.size + col];
    };
    float squares = 0;
    for (int col = lane_id(); col < op.size; col += kWarp) squares += weighted(col) * weighted(col);
    const float factor = op.factor(head / heads, warp_reduce(squares, Sum{}));
    for (int col = lane_id(); col < op.size; col += kWarp) x[col] = weighted(col) * factor;
  }
};

// Grid: rows, distances.
struct ScoreDistances {
  static constexpr int kThreads = 256;

  ops::ScoreDistances op;

  __device__ void run() const {
    const int distance = static_cast<int>(blockIdx.y) * block_threads() + thread_id();
    if (distance >= op.out.width) return;
    float sum = 0;
    for (int i = 0; i < op.x.width; ++i) sum += op.x.row(blockIdx.x)[i] * op.table[distance * op.x.width + i];
    op.out.row(blockIdx.x)[distance] = sum;
  }
};

// For a kernel in which a thread takes one of `count` values.
template <class Kernel>
void launch_values(const Queue& queue, const Kernel& kernel) {
  launch(queue, kernel, static_cast<unsigned>(ceil_div<int64_t>(kernel.count, Kernel::kThreads)));
}

}  // namespace

void enqueue(const Queue& queue, const ops::Embed& op) {
  launch(queue, Embed{op.out, op.table, op.tokens, op.scale}, op.out.count,
         threads_for(ceil_div(op.table.cols, 16), Embed::kThreads));
}

void enqueue(const Queue& queue, const ops::Gather& op) {
  launch(queue, Gather{op.out, op.x, op.indices}, op.out.count, threads_for(op.out.width, Gather::kThreads));
}

void enqueue(const Queue& queue, const ops::RmsNorm& op) {
  using Short = RmsNorm<true>;
  using Long = RmsNorm<false>;
  if (op.x.width <= Norm::kPiece) {
    const int warps = std::clamp(op.x.count, 1, Short::kThreads / kWarp);
    launch(queue, Short{{op}}, ceil_div(op.x.count, warps), warps * kWarp);
  } else {
    launch(queue, Long{{op}}, op.x.count, threads_for(op.x.width / 4, Long::kThreads));
  }
}

void enqueue(const Queue& queue, const ops::LayerNorm& op) {
  launch(queue, LayerNorm{op}, ceil_div(op.x.count, LayerNorm::kThreads / kWarp));
}

void enqueue(const Queue& queue, const ops::Activate& op) {
  launch_values(queue, Activate{op.gate.data, op.up.data, int64_t{op.gate.count} * op.gate.width, op.activation});
}

void enqueue(const Queue& queue, const ops::ApplyGates& op) {
  launch_values(queue,
                ApplyGates{op.x.data, op.gates.data, int64_t{op.x.count} * op.x.width, op.x.width / op.gates.width});
}

void enqueue(const Queue& queue, const ops::SoftCap& op) {
  launch_values(queue, SoftCap{op.x.data, int64_t{op.x.count} * op.x.width, op.cap});
}

void enqueue(const Queue& queue, const ops::MixMessage& op) {
  launch_values(queue, MixMessage{op, int64_t{op.x.count} * op.x.width});
}

void enqueue(const Queue& queue, const ops::AddScaled& op) {
  launch_columns(queue, AddScaled{op}, op.out.count, op.width);
}

void enqueue(const Queue& queue, const ops::ClipHeads& op) {
  const int heads = op.x.width / op.size;
  launch(queue, ClipHeads{op, heads}, ceil_div(op.x.count * heads, ClipHeads::kThreads / kWarp));
}

void enqueue(const Queue& queue, const ops::ScoreDistances& op) {
  launch_columns(queue, ScoreDistances{op}, op.out.count, op.out.width);
}

}  // namespace moraine::cuda
