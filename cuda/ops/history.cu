// The ops that look back over a History: ops::Convolve and ops::Compress, and ops::Remember, which only fills it.
#include "cuda/device/history.cuh"

namespace moraine::cuda {
namespace {

// Grid: rows, channels.
template <class Recurrent>
struct LookBack {
  static constexpr int kThreads = 256;

  Batch batch;
  Recurrent op;
  bool computes;
  bool remembers;

  __device__ void run() const {
    const int row = static_cast<int>(blockIdx.x);
    const int channel = static_cast<int>(blockIdx.y) * block_threads() + thread_id();
    if (channel >= op.out.width) return;
    if (computes) op.out.row(row)[channel] = op.at(batch, row, channel);
    if (remembers) remember(batch, op, row, channel);
  }
};

// Grid: rows, channels.
struct Remember {
  static constexpr int kThreads = 256;

  Batch batch;
  History history;

  __device__ void run() const {
    const int channel = static_cast<int>(blockIdx.y) * block_threads() + thread_id();
    remember(batch, history, static_cast<int>(blockIdx.x), channel, history.rows.width);
  }
};

template <class Recurrent>
void look_back(const Queue& queue, const Batch& batch, const Recurrent& op) {
  const int threads = threads_for(op.out.width, LookBack<Recurrent>::kThreads);
  const dim3 grid(batch.rows, ceil_div(op.out.width, threads));
  // Writing the tail must normally wait for a second launch. But where each row is a sequence of its own, no other
  // thread reads what a thread replaces, so one launch does both.
  const bool at_once = batch.has_one_row_per_sequence() && !batch.is_tentative;
  launch(queue, LookBack<Recurrent>{batch, op, true, at_once}, grid, threads);
  if (!at_once && !batch.is_tentative) launch(queue, LookBack<Recurrent>{batch, op, false, true}, grid, threads);
}

}  // namespace

void enqueue(const Queue& queue, const ops::Convolve& op) { look_back(queue, op.batch, op.convolution); }

void enqueue(const Queue& queue, const ops::Compress& op) { look_back(queue, op.batch, op.compression); }

void enqueue(const Queue& queue, const ops::Remember& op) {
  const int threads = threads_for(op.history.rows.width, Remember::kThreads);
  launch(queue, Remember{op.batch, op.history}, dim3(op.batch.rows, ceil_div(op.history.rows.width, threads)), threads);
}

}  // namespace moraine::cuda
