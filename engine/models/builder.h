#pragma once

#include <array>

#include "engine/models/choice.h"
#include "engine/models/hyperparameters.h"
#include "engine/models/journal.h"
#include "engine/models/model.h"
#include "engine/models/weights.h"

// The kit from which a family builds its layers. It runs once, while ModelFile reads the headers.
//
// A layer's constructor asks Weights for its tensors, and declares in the ModelShape what it will need at run time: KV,
// recurrent state and scratch. The planner sizes memory from that shape, so a layer's run() allocates nothing on the
// device, and only queues ops. A *key* here is a GGUF metadata key, unless it goes with values.
namespace moraine {

// A buffer of [rows][width] that keeps its values from one layer to a later one, within a step.
struct Carried {
  int start = 0;  // in floats for each row
  int width = 0;

  Rows in(const Step& step) const {
    const size_t offset = static_cast<size_t>(step.all_rows) * start + static_cast<size_t>(step.first_row) * width;
    return {width == 0 ? nullptr : step.memory.carried + offset, step.batch.rows, width};
  }
};

// What all of a model's layers are built from, and the shape that they add their needs to.
struct ModelBuilder {
  // Reads the keys that every family has. With `drafted`, the family builds that model's MTP block and no other layer.
  ModelBuilder(const Hyperparameters& model_keys, Weights& model_weights, const Model* drafted = nullptr);

  bool builds_mtp() const { return trunk != nullptr; }

  // Each declares a cache: paged KV, a sliding window's KV, or `floats` of state for each sequence. The result is the
  // index, or for state the offset in floats, that the layer passes to KvView.
  int add_paged(const KvShape& keys_and_values);
  int add_window(const KvShape& keys_and_values);
  size_t add_state(size_t floats, std::initializer_list<int> input_widths);  // those of the op that writes the state
  // Declares the step's next call of KvView::attend() or select(). Attention that is sparse passes its Choice.
  // `products` is the multiply-adds for one query token and one key.
  void will_read(int cache, double products, const Choice& sparse = {});
  // will_read() for attention that, unless it is sparse, does not depend on its keys' positions. See HostAttention.
  void will_attend(int cache, double products, const Choice& sparse);
  Carried add_carried(int width);
  // Where the model has got to, after so many layers. Its `leg` is left to the caller.
  Boundary boundary(int layers) const;
  // Calls `build`, and returns where Temporaries may start that are to outlast all those which it made.
  int scratch_of(const std::function<void()>& build);

  // Reads the size of a head from `key`. The size must be a multiple of 8, and at most `largest`.
  int head_size(std::string_view key, int largest, std::optional<int> fallback = {}) const;
  // The width of `count` heads of `size` values, side by side. If that is beyond kMaxWidth, the error names `key`.
  int joined(std::string_view key, int count, int size) const;

  // The full name of PART in the first layer that has it.
  std::optional<std::string> find_in_layers(std::string_view part) const;
  // Call it where a fix in Moraine has changed the KV that this kind of file gives. It changes kv_root(), so that
  // blocks which an earlier version left on disk are not reused. Other models keep their stored blocks.
  void revise_kv() { shape.kv_revision = 2; }

  const Hyperparameters& keys;
  Weights& weights;
  const Model* trunk;
  ModelShape shape;       // for an MTP block, `layers` is its number until it is built
  float epsilon;          // of every norm
  Choice choice;          // of the last layer that had an indexer
  int expert_visits = 0;  // so far; see expert_visits()
};

// One of a model's layers, while it is made.
struct LayerBuilder {
  ModelBuilder& model;
  int index;

  // "blk.INDEX.PART"
  std::string name(std::string_view part) const { return "blk." + std::to_string(index) + "." + std::string(part); }
  bool has(std::string_view part) const { return model.weights.has(name(part)); }
  // A count that the file may give for each layer.
  int count(std::string_view key, int lowest, int highest, std::optional<int> fallback = {}) const {
    return model.keys.layer_count(key, index, lowest, highest, fallback);
  }
  const Matrix* vector(std::string_view part, int size) const { return model.weights.vector(name(part), size); }
};

// Attention, or a feed-forward layer: what a layer adds to the residual.
class Branch {
 public:
  virtual ~Branch() = default;
  // Reads `x`, which is already normalised, and adds `scale` times its result to `out`.
  virtual void run(const Step& step, Rows out, Rows x, float scale) const = 0;
  // Whether a row's result depends on that row alone, and nothing is kept of it.
  virtual bool is_stateless() const { return false; }
  // If so, run() may get more rows than a chunk has, and gives all of them at once to the routed experts alone.
  virtual bool has_experts() const { return false; }
};

// A weight matrix and its optional bias, as an argument of ops::Project. One that is default-constructed is absent.
class Linear {
 public:
  Linear() = default;
  explicit Linear(const ScaledMatrix* weights, const Matrix* bias = nullptr) : weights_(weights), bias_(bias) {}
  // PART.weight, and PART.bias if the file has one.
  Linear(const LayerBuilder& layer, const std::string& part, int inputs, int outputs);

  explicit operator bool() const { return weights_ != nullptr; }
  const Matrix& weights() const { return *weights_; }
  int outputs() const { return weights_ == nullptr ? 0 : weights_->rows; }
  // An absent one gives an empty Projection.
  Projection into(Rows out, float scale = 1) const {
    return weights_ == nullptr ? Projection{} : Projection{out.data, *weights_, floats(bias_), scale * weights_->scale};
  }
  Projection added_to(Rows out, float scale) const {
    return {out.data, *weights_, floats(bias_), scale * weights_->scale, true};
  }

 private:
  const ScaledMatrix* weights_ = nullptr;
  const Matrix* bias_ = nullptr;
};

// Runs those of the projections that are not empty, in as few ops as will hold them.
void project(Backend& backend, HostWeights* host_weights, Rows x, std::span<const Projection> projections);
inline void project(const Step& step, Rows x, std::initializer_list<Projection> projections) {
  project(step.backend, step.host_weights, x, projections);
}

// out = x. An `x` of one row serves all.
inline void copy_rows(Backend& backend, Rows out, Rows x) {
  backend.run(ops::AddScaled{.out = out, .x = x, .width = out.width, .keep = 0});
}
inline void copy_rows(const Step& step, Rows out, Rows x) { copy_rows(step.backend, out, x); }
inline void clear_rows(const Step& step, Rows rows) { step.backend.clear(rows.data, sizeof(float) * rows.size()); }
// The rows of `x` that are the step's outputs. If those are not all, they are gathered at `room`.
inline Rows outputs_of(const Step& step, Rows x, float* room) {
  if (step.output_rows == nullptr) return x;
  const Rows outputs{room, step.outputs.rows, x.width};
  step.backend.run(ops::Gather{outputs, x, step.output_rows});
  return outputs;
}
// The same values, as rows of `width`: a row for each head, or for each stream.
inline Rows rows_of(Rows rows, int width) { return {rows.data, rows.count * (rows.width / width), width}; }
// A vector of weights, as one row.
inline Rows row_of(const Matrix* vector) { return {const_cast<float*>(floats(vector)), 1, vector->cols}; }

// The kCount buffers, each [rows][width], that pass between the ops of one run(). Every Temporaries starts at the same
// address in Activations::scratch, so its buffers are good only until another's are written. Two that are in use
// together are kept apart by giving one the other's end() as its `start`.
template <size_t kCount>
class Temporaries {
 public:
  Temporaries() = default;
  Temporaries(ModelBuilder& model, const std::array<int, kCount>& widths, int start = 0)
      : widths_(widths), start_(start), end_(start) {
    for (const int width : widths) end_ += round_up(width, kAlignment);
    model.shape.scratch_width = std::max(model.shape.scratch_width, end_);
  }

  int end() const { return end_; }

  // For a branch with routed experts, whose buffers are for all the rows of a pass.
  void span_passes(ModelBuilder& model) const {
    model.shape.pass_scratch_width = std::max(model.shape.pass_scratch_width, end_);
  }

  // The buffers for this step's rows. A buffer of width 0 has a null address.
  std::array<Rows, kCount> in(const Step& step) const { return in(step.memory.scratch, step.batch.rows); }
  std::array<Rows, kCount> in(float* scratch, int rows) const {
    std::array<Rows, kCount> result{};
    float* next = scratch + static_cast<size_t>(rows) * start_;
    for (size_t i = 0; i < kCount; ++i) {
      result[i] = {widths_[i] == 0 ? nullptr : next, rows, widths_[i]};
      next += static_cast<size_t>(rows) * round_up(widths_[i], kAlignment);
    }
    return result;
  }

 private:
  static constexpr int kAlignment = 64;

  std::array<int, kCount> widths_{};
  int start_ = 0;  // in floats for each row, as is end_
  int end_ = 0;
};

}  // namespace moraine
