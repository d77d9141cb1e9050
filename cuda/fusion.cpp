#include "cuda/fusion.h"

#include <algorithm>

#include "cuda/ops/launches.h"

namespace moraine::cuda {
namespace {

// Every block of a mat-vec repeats a fused norm. Past this many weights, that takes longer than a launch.
constexpr int64_t kMostNormedWeights = int64_t{48} << 20;
// One block takes a Sequel, in a few rounds of loads.
constexpr size_t kMostActivated = 4096, kMostReplied = 16384;

// Takes commands from the front of a run. A pattern works on a copy, and hands that back if it has matched.
class Cursor {
 public:
  explicit Cursor(std::span<const Command> commands) : rest_(commands) {}

  bool is_done() const { return rest_.empty(); }

  const Command& take_any() {
    const Command& command = rest_.front();
    rest_ = rest_.subspan(1);
    return command;
  }

  // The next command, if it is a T that `fits`; else null.
  template <class T>
  const T* take(const auto& fits) {
    const T* next = nullptr;
    if (is_done()) return next;
    if constexpr (std::is_same_v<T, Clear>) {
      next = std::get_if<Clear>(rest_.data());
    } else {
      next = std::get_if<T>(std::get_if<Op>(rest_.data()));
    }
    if (next == nullptr || !fits(*next)) return nullptr;
    take_any();
    return next;
  }

 private:
  std::span<const Command> rest_;
};

bool is_same(Rows a, Rows b) { return a.data == b.data && a.count == b.count && a.width == b.width; }

bool overlap(Rows a, Rows b) {
  return std::less()(a.data, b.data + b.size()) && std::less()(b.data, a.data + a.size());
}

// The blocks of a mat-vec read the norm's input in any order, while others already write.
bool can_norm_join(const ops::RmsNorm& norm, const ops::Project& op) {
  if (!is_same(norm.out, op.x) || norm.adds || norm.weight_rows != 1 || overlap(norm.out, norm.x)) return false;
  int64_t weights = 0;
  for (const Projection& projection : op.projections()) {
    const Rows out{projection.out, op.x.count, projection.weights.rows};
    if (overlap(out, norm.x) || overlap(out, norm.out)) return false;
    weights += int64_t{projection.weights.rows} * projection.weights.cols;
  }
  return weights <= kMostNormedWeights;
}

bool is_thin(const ops::Project& op) {
  const Matrix& weights = op.projections().front().weights;
  return op.projections().size() == 1 && !is_quantised(weights.type) && weights.rows <= Routes::kMaxExperts;
}

Sequel take_sequel(Cursor& cursor) {
  const auto* activate = cursor.take<ops::Activate>(
      [](const auto& op) { return op.gate.size() <= kMostActivated && op.gate.size() % 4 == 0; });
  if (activate != nullptr) return {.activate = activate};
  return {.reply = cursor.take<ops::AddReply>([](const auto& op) { return op.out.size() <= kMostReplied; })};
}

// Each row has a block of its own, so the ops that follow the read must keep to their rows.
HyperRead take_hyper_read(Cursor& cursor) {
  HyperRead ops{.read =
                    cursor.take<ops::ReadHyperResidual>([](const auto& op) { return op.out.count <= kMostFusedRows; })};
  if (ops.read == nullptr) return ops;
  const Rows out = ops.read->out;
  const auto keeps_rows = [&](Rows written) {
    const HyperResidual& streams = ops.read->streams;
    return !overlap(written, streams.residual) && !overlap(written, streams.weights) &&
           !overlap(written, ops.read->lagged) && (is_same(written, out) || !overlap(written, out));
  };
  ops.norm = cursor.take<ops::RmsNorm>([&](const auto& op) { return is_same(op.x, out) && keeps_rows(op.out); });
  const auto rows_of = [&](const Clear& clear) {
    return Rows{static_cast<float*>(clear.memory), out.count, out.width};
  };
  const auto* clear = cursor.take<Clear>([&](const Clear& op) {
    return op.bytes == sizeof(float) * out.size() && keeps_rows(rows_of(op)) &&
           (ops.norm == nullptr || !overlap(rows_of(op), ops.norm->out));
  });
  if (clear != nullptr) ops.cleared = rows_of(*clear);
  return ops;
}

Routing take_routing(Cursor& cursor) {
  Routing ops{.route = cursor.take<ops::Route>([](const auto& op) { return op.batch.rows == op.logits.count; })};
  if (ops.route != nullptr) ops.dispatch = cursor.take<ops::DispatchExperts>([](const auto&) { return true; });
  if (ops.dispatch != nullptr) ops.post = cursor.take<ops::PostMisses>([](const auto&) { return true; });
  return ops;
}

// Each of these launches the pattern that starts at `cursor`, if one does.

bool fuse_mat_vec(const Queue& queue, Cursor& cursor) {
  const auto* norm = cursor.take<ops::RmsNorm>([](const auto&) { return true; });
  const auto* project = cursor.take<ops::Project>([&](const auto& op) {
    return op.x.count <= kMostFusedRows && !op.projections().empty() && (norm == nullptr || can_norm_join(*norm, op));
  });
  if (project == nullptr) return false;
  if (is_thin(*project)) {
    if (const Routing routing = take_routing(cursor); routing.route != nullptr) {
      project_thin(queue, norm, *project, routing);
      return true;
    }
    if (const HyperRead read = take_hyper_read(cursor); read.read != nullptr) {
      project_thin(queue, norm, *project, read);
      return true;
    }
  }
  project_few(queue, norm, *project, take_sequel(cursor));
  return true;
}

bool fuse_experts(const Queue& queue, Cursor& cursor) {
  const auto* experts = cursor.take<ops::RunExperts>([](const auto& op) { return op.x.count <= kMostFusedRows; });
  if (experts != nullptr) run_experts_few(queue, *experts, take_sequel(cursor));
  return experts != nullptr;
}

bool fuse_hyper_read(const Queue& queue, Cursor& cursor) {
  const HyperRead ops = take_hyper_read(cursor);
  if (ops.read != nullptr) read_hyper(queue, ops);
  return ops.read != nullptr;
}

bool fuse_pooling(const Queue& queue, Cursor& cursor) {
  const auto* pool = cursor.take<ops::Compress>(
      [](const auto& op) { return op.batch.has_one_row_per_sequence() || op.batch.is_tentative; });
  if (pool == nullptr) return false;
  const auto* store = cursor.take<ops::RotateAndStore>([&](const auto& op) {
    return op.layout.latent() && op.layout.kv_heads == 1 && op.qkv.q.width == 0 &&
           is_same(op.qkv.k, pool->compression.out);
  });
  if (store != nullptr) pool_and_store(queue, *pool, *store);
  return store != nullptr;
}

bool take_one(const Queue& queue, Cursor& cursor) {
  enqueue_alone(queue, cursor.take_any());
  return true;
}

}  // namespace

void enqueue_alone(const Queue& queue, const Command& command) {
  if (const auto* clear = std::get_if<Clear>(&command)) {
    check(cudaMemsetAsync(clear->memory, 0, clear->bytes, queue.stream), "clear memory");
  } else {
    std::visit([&](const auto& op) { enqueue(queue, op); }, std::get<Op>(command));
  }
}

void enqueue_fused(const Queue& queue, std::span<const Command> commands) {
  for (Cursor cursor(commands); !cursor.is_done();) {
    for (const auto pattern : {fuse_mat_vec, fuse_experts, fuse_hyper_read, fuse_pooling, take_one}) {
      if (Cursor tried = cursor; pattern(queue, tried)) {
        cursor = tried;
        break;
      }
    }
  }
}

}  // namespace moraine::cuda
